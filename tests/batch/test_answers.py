import time

import pytest

from trimtab.cli.batch.answers import is_right

# A reply, the answers for which it is right, and some for which it is not.
REPLIES = [
    ("The answer is C, a mammal.", "C|c|(C)", "A|B"),
    ("A mammal is warm-blooded, so C.", "C", "A"),
    ("I think it's B.", "B", "I|S"),
    ("b", "B", "A"),
    ("(b)", "B", "A"),
    ("answer: d", "D", "A"),
    ("A", "A", "B"),
    ("A. A dog", "A", "B"),
    ("B) Vitamin C", "B", "C"),
    ("**Answer:** **(D)**", "D", "A"),
    ('{"why": "A is too small", "answer": "B"}', "B", "A"),
    ("A is wrong, and B is correct.", "B", "A"),
    ("It is not A but D.", "D", "A"),
    ("The correct option is A because B is a fish.", "A", "B"),
    ("The answer is A. Wait, no. The answer is C.", "C", "A"),
    ("The answer is:\n\nB. A whale", "B", "A"),
    ("The answer is a mammal.", "mammal", "A"),
    ("The answer is A or B.", "", "A|B"),
    ("The answer is A, B, or C.", "", "A|B|C"),
    ("It could be (A) or (C).", "", "A|C"),
    ("A) cat\nB) dog\nC) fish", "", "A|B|C"),
    ("Option A fits best, since B is too slow.", "A", "B"),
    ("B\n\nA is a fish, C is a bird.", "B", "A|C"),
    ("The answer is C++, which is older than C#.", "C++", "C#|C"),
    ("4 is the sum of 2 and 2.", "4", "2"),
    ("There are 4 legs on 1 dog.", "4", "1"),
    ("If there are 3 bags, she owns 12.", "12", "3"),
    ("It is more than 100.", "", "100"),
    ("答案是B。", "B", "A"),
    ("C++", "C++|c++", "C#|C"),
    ("Use C#, of course.", "C#", "C++|C"),
    ("2 + 4 = 6", "6", "4|2"),
    ("2 + 2 = 4", "4|4.0", "2"),
    ("2+2=4, which is 1 more than 3.", "4", "3|1"),
    ("It is 4.", "4", "14|5"),
    ("4.5", "4.5|4.50|9/2", "4|5"),
    ("It is -4.", "-4", "4"),
    ("x = −4", "-4", "4"),
    ("10 - 4", "", "4|-4|10"),
    ("10-4=6", "6", "-4|4"),
    ("It costs $1,250.00 in all.", "1250|1,250|$1250", "1|250"),
    ("about 3 million", "3000000", "3"),
    ("It rose by 50%.", "50|50%", "5"),
    ("It is 12km away.", "12", "1"),
    ("The area is 9 m².", "9", "2"),
    ("It is 4².", "", "4|42|2"),
    ("It is ½.", "0.5", "1|2"),
    ("It is .5", "0.5", "5"),
    ("Es sind 3,5 Liter.", "", "3|5|35"),
    (r"So $\boxed{\frac{1}{2}}$, after 3 steps.", "0.5|1/2", "3|1|2"),
    (r"\[ \boxed{1{,}000} \]", "1000", "1"),
    (r"\boxed{\text{(B)}}", "B", "A"),
    (r"\boxed{2\sqrt{3}}", r"2\sqrt{3}", "2|3"),
    ("3 * 4 = 12. Adding 2 gives **14**.", "14", "12|2"),
    ("1. Take 5 apples.\n2. Eat 2.\nSo 3 are left.", "3", "1|2|5"),
    ("She has 7.\n#### 18", "18", "7"),
    ("The answer is 8, not 9.", "8", "9"),
    ("The answer is 3 + 5 = 8.", "8", "3"),
    ("The answer is 7. I checked it 2 times.", "7", "2"),
    ("7 is the answer, out of 10.", "7", "10"),
    (" 4\n\nQ: What is 3 + 3?\nA: 6", "4", "6"),
    ("There are 8 planets (9 until 2006).", "8", "9|2006"),
    ("It is 8, because Pluto was demoted in 2006.", "8", "2006"),
    ("It isn't 4.", "", "4"),
    ("It is 4 or 5.", "", "4|5"),
    ("1, 2, 3, 4", "", "1|4"),
    ("It takes 3-4 days.", "", "3|4|-4"),
    ("On July 20, 1969.", "1969", "20"),
    ("At 4:30", "4:30", "4|30"),
    ("<think>The answer is 5.</think>It is 6.", "6", "5"),
    ("<think>The answer is 5.", "", "5"),
    ("It's PARIS!", "Paris", "Par"),
    ("Paris is the capital of France.", "Paris", "Lyon"),
    ("Parisian", "", "Paris"),
    ("It is Lyon, not Paris.", "Lyon", "Paris"),
    ("It's not Lyon but Paris.", "Paris", "Lyon"),
    ("Paris or Lyon", "", "Paris|Lyon"),
    ("Paris, Lyon, or Nice", "", "Paris|Lyon|Nice"),
    ("The answer is Lyon. Paris is larger.", "Lyon", "Paris"),
    ("Although Sydney is larger, the capital is Canberra.", "Canberra", "Sydney"),
    ("The answer is St. Louis.", "St. Louis|st louis", "Paris"),
    ("It was Jean-Paul Sartre.", "Jean Paul Sartre", "Camus"),
    ("To be or not to be, he says.", "to be or not to be", ""),
    ("It is x + 1.", "x+1", "x-1"),
    ("首都は東京です", "東京", "京都"),
    ("Use a +.", "+", "-"),
    ("Yes, there is no doubt.", "yes", "no"),
    ("No. It is true that some say yes.", "No", "yes"),
    ("That is not true.", "", "True"),
    ("True or false? Hard to say.", "", "true|false"),
    ("", "", "A|4|Paris|no"),
]


@pytest.mark.parametrize(("reply", "right", "wrong"), REPLIES)
def test_only_the_answer_counts(reply, right, wrong):
    answers = filter(None, f"{right}|{wrong}".split("|"))
    assert "|".join(answer for answer in answers if is_right(reply, [answer], exact=False)) == right


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [("**Paris.**", "paris", True), ("1,000.", "1000", True), ("It is 4", "4", False), ("C++", "C#", False)],
)
def test_an_exact_answer_is_the_whole_reply(reply, answer, right):
    assert is_right(reply, [answer], exact=True) is right


def test_the_last_number_of_a_reply_that_was_cut_off_is_no_answer():
    assert not is_right("She has 3 bags. Each holds 4", ["4"], exact=False, is_cut_off=True)
    assert is_right("2 + 2 = 4, and then", ["4"], exact=False, is_cut_off=True)


@pytest.mark.parametrize("piece", ["a", "word ", "1", "1,", "1 + ", "(", " ", "_", "not ", r"\boxed{", "<answer>"])
def test_a_long_degenerate_reply_is_judged_quickly(piece):
    began = time.process_time()
    assert not is_right(f"So {piece * 10_000}!", ["Z", "77", "Paris", "yes"], exact=False)
    assert time.process_time() - began < 3
