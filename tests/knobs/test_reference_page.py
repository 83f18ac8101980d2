from tests.knobs.reference_page import PAGE, render


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "rewrite it with: python -m tests.knobs.reference_page"
