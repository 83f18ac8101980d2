"""What every report must do in Chromium."""

_OVERLAPS = """() => [...document.querySelectorAll("svg")].flatMap(plot => {
  const frame = plot.getBoundingClientRect()
  const labels = [...plot.querySelectorAll("text")].filter(label => label.textContent)
  const boxes = labels.map(label => label.getBoundingClientRect())
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom
  const isCut = box => box.left < frame.left - 1 || box.right > frame.right + 1
  return labels.filter((_, index) => isCut(boxes[index]) || boxes.slice(0, index).some(box => meet(box, boxes[index])))
}).map(label => label.textContent)"""
_UNLABELLED = """() => [...document.querySelectorAll("tbody td")].filter(cell =>
  !cell.closest("table").tHead.checkVisibility() && getComputedStyle(cell, "::before").content.length <= 2).length"""


def look_at(tab, path):
    """It loads nothing else, and is legible at any width. The tab is left at a desktop's."""
    requested = []

    def note(request):
        requested.append(request.url)

    tab.on("request", note)
    tab.goto(path.as_uri())
    tab.remove_listener("request", note)
    assert requested == [path.as_uri()]
    for width in (390, 1160, 1360):
        tab.set_viewport_size({"width": width, "height": 800})
        page_width = tab.evaluate("document.documentElement.scrollWidth")
        found = page_width, tab.evaluate(_OVERLAPS), tab.evaluate(_UNLABELLED)
        assert found == (width, [], 0), found
