# ruff: noqa: E501, RUF001
import random

import pytest

from benchmarks.grading import math500_cases, shortfalls, tally
from rollout_worker.rewards.builtin import Choice, ExactMatch, Math
from rollout_worker.rewards.math_grader import MathGrader
from tests.support.harness import SHARED, needs_shared

# Each line is: a gold | answers that are right | answers that are wrong. Answers are parted by " ; ".
VALUES = r"""
58 | 58 ; 58.0 ; 058 ; x = 58 ; \textbf{58} ; \mathbf{58} ; \$58 ; 58 apples ; 29 \cdot 2 = 58 | 59 ; -58 ; 58 or 59 ; 58!
2\sqrt{5} | 2\sqrt{5} ; \sqrt{20} ; 2√5 ; 2*sqrt(5) ; 4.472136 ; 2\sqrt5 \approx 4.47 | 2 ; 5 ; 4.47
2 | 2 \text{ cm} ; \frac42 ; 2.00 | 2\sqrt{5} ; 2t ; 2 t ; 2m ; 2x ; 2\pi ; 2 pi ; 2i ; 2\mathrm{i} ; 2 million ; 2 \text{ or more} ; 2^2 ; 2 xy
3e-9 | 3e-9 ; 3E-09 ; 3 \times 10^{-9} ; 0.000000003 ; 3 × 10⁻⁹ ; 3.0 x 10^-9 ; 30e-10 | 8e-9 ; 6e-9 ; 0 ; 3e-8 ; 3
4.5e33 | 4.5 \times 10^{33} ; 4.5e+33 ; 4.50\cdot10^{33} \text{ erg/s} | 9e33 ; 4.6e33 ; 4.5
1.6e-19 | 1.6\times10^{-19}\,\mathrm{C} | 3.2e-19 ; -1.6e-19
2^{-60} | \frac{1}{2^{60}} ; 4^{-30} | 2^{-61} ; 0
2^{100} | 4^{50} | 2^{100}+1
0 | 0.0 ; -0 ; \sin(\pi) | 10^{-30} ; 0.0000001
5 cm | 5 cm ; 5\text{ cm} ; 5 ; 5cm ; 5 centimeters ; 5\,\mathrm{cm} ; \text{5 cm} | 5 m ; 5\text{ m} ; 5 \text{ cm}^2 ; 5 inches ; 6 cm ; 5 \text{ kg}
5\text{ m} | 5 m ; 5m ; 5 metres | 5 cm ; 5 \text{ m/s} ; 5 s
9.8 \mathrm{~m/s^2} | 9.8 m/s^2 ; 9.8\,\mathrm{m}\,\mathrm{s}^{-2} ; 9.8 | 9.8 m/s ; 9.8 \text{ ft/s}^2
12 \text{ cm}^2 | 12 square centimeters ; 12 cm² | 12 cm ; 12 \text{ cm}^3
\$5 | 5 dollars ; \$5.00 ; 5 | 5 cents ; €5
2m | 2 m ; m \cdot 2 | 2 ; 2M
1250 | 1\,250 ; 1,250 ; 1{,}250 ; 1 250 ; 1,\!250 ; \$1,250.00 | 1.250 ; 250 ; 1
2000000 | 2 million ; 2,000,000 ; 2e6 | 2000001 ; 2000000.4
12345.67 | 12,345.67 | 12345.68
12.5 | 12.5\% ; 12.5% ; \frac{25}{2} ; 12\frac12 ; 12 1/2 ; 12.5 percent | 12 ; 125\%
12.5\% | 12.5 ; 0.125 ; \frac18 ; 12.5 \% | 0.125\% ; 25\% ; 1250
0.25 | 25\% ; 1/4 ; .25 ; ¼ | 25
\frac{1}{3} | 0.333333 ; 0.3333333333 ; 1/3 ; \dfrac13 ; 3^{-1} | 0.33 ; 0.3 ; \frac{333333}{1000000}
6 | 2(3) ; (2)(3) ; 3! ; 12(\frac12) ; 2 \log_2(8) | 5
90^\circ | 90 ; 90° ; 90 degrees ; 90^{\circ} ; \pi/2 ; \frac{\pi}{2} \text{ radians} | 180^\circ ; 90 \text{ radians} ; \pi ; \frac{\pi}{2} \text{ cm}
\frac{\pi}{2} \text{ rad} | 90° ; \theta = 90 degrees | 90 ; 45° ; 90^\circ C
\frac{180}{\pi} | \frac{180}{\pi}^\circ ; \frac{180}{\pi} \text{ degrees} | 180^\circ
\frac{180}{\pi}^\circ | \frac{180}{\pi} | \pi
3 | x = 3 ; f(2) = 3 ; a + b = 3 ; AB = 3 ; 1 x 3 = 3 ; x = 2y + 1 = 3 ; 3x = 3 \cdot 1 = 3 | 3x = 9 ; 3x1
18 | exactly 18 | at least 18 ; At most 18 ; \text{at least } 18 ; 18 at most ; over 18 ; up to 18 days
at least 18 | 18 | 19
\{1,2\} | 2, 1 ; \{2, 1\} | (1,2) ; [1,2] ; (2,1)
\{1,2,3\} | 3, 2, 1 | (1,2,3)
(1,2) | 1, 2 ; 1 < x < 2 ; \{x=1, y=2\} | \{1,2\}
25^\circ C | 25 °C ; 25 degrees Celsius ; 25 | 25^\circ F
52_8 | 52_{8} ; 52 | 52_9 ; 42_8
listen | listen ; \text{Listen} ; LISTEN | silent ; \text{silent} ; listen or silent
\text{even} | even ; \textbf{Even} | odd ; not even ; neve
\text{No solution} | no solution | 0
no | No | on ; yes
\text{(C)} | C ; (C) ; \text{C} ; \textbf{(C) } 12 | B ; C or D ; -C
\textbf{(C)}\ 12 | 12 ; C ; \text{(C)} ; (C) 12 ; \text{(C) } 12.0 | 13 ; B ; \textbf{(B)}\ 12 ; \textbf{(C)}\ 13
12 | \textbf{(C)}\ 12 ; (C) 12 | C ; \textbf{(C)}\ 13 ; (B) 11 or (C) 12
4:30 | 04:30 | 2:15 ; 4:31
xy | yx ; x \cdot y | x ; 2xy
\frac{m}{M} | m/M | \frac{M}{m} ; 1
\frac{1}{2} m v^2 | \frac{mv^2}{2} ; 0.5 m v^2 | \frac12 ; m v^2
3e-19 x | 3 \times 10^{-19} x | 8 \times 10^{-19} x
x^2 - 1 | (x-1)(x+1) ; y = x^2 - 1 ; x**2 - 1 ; x² − 1 | x^2 + 1 ; t^2 - 1
\sqrt{x^2} | \sqrt{x^{2}} | x
\cot x | \frac{\cos x}{\sin x} ; cot(x) | \tan x
6 - 5i | -5i + 6 | 6 ; 6 + 5i
x=5 | 5 ; x = 5.0 | y = 5 ; x = -5
y = 2x + 3 | 2x + 3 ; y = 3 + 2x ; 2x - y + 3 = 0 | y = 2x ; 3
5x - 7y + 4 = 0 | -5x + 7y - 4 = 0 | 0 ; 5x + 7y + 4 = 0
(3,4] | (3, 4] ; \left(3,4\right] ; 3 < x \le 4 ; x \in (3, 4] | [3,4] ; (3,4) ; 4
(2,\infty) | x > 2 ; (2, ∞) ; (2, +\infty) ; (2, inf) | [2,\infty) ; x < 2
(-\infty, 0) \cup (1, \infty) | (1,\infty) \cup (-\infty,0) | (1, \infty) ; (-\infty, 0] \cup (1, \infty)
(1,200) | (1, 200) ; (1.0, 200) | 1200 ; (200, 1)
(6,31,-1) | (6, 31, -1) ; (x, y, z) = (6, 31, -1) | (31, 6, -1) ; (6, 31)
(1e-9, 2e-9) | (10^{-9}, 2 \times 10^{-9}) | (1e-9, 3e-9)
1,-2 | -2, 1 ; 1 and -2 ; x = 1 or x = -2 ; \{1, -2\} ; 1 \text{ and } -2 | 1 ; -2 ; 1, -2, 3
1 \pm \sqrt{19} | 1 + \sqrt{19}, 1 - \sqrt{19} | 1 + \sqrt{19}
\begin{pmatrix} 1/2 \\ 1e-9 \end{pmatrix} | \begin{bmatrix} 0.5 \\ 10^{-9} \end{bmatrix} | \begin{pmatrix} 1/2 \\ 2e-9 \end{pmatrix}
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} | \begin{bmatrix}1&2\\3&4\end{bmatrix} | \begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix} ; 4
4:30 \text{ p.m.} | 4:30 p.m. ; 4:30 \text{ PM} | 4:30 \text{ a.m.} ; 5:30 \text{ p.m.}
c^{2}\left(\gamma^{2}-1\right) | (\gamma^2 - 1) c^2 | c^2 (\gamma^2 + 1) ; 2 c^2 (\gamma^2 - 1)
I_0 R | R I_{0} | I_1 R ; i R ; I R
e_1 + i_2 | i_2 + e_1 | e_2 + i_2
2 m g | 2gm | 2
np.arcsin(10/13) | \arcsin(\frac{10}{13}) | \frac{10}{13}
-1./3 | -\frac13 ; -0.\overline{3} | -1
5 \mu m | 5\,\mu\text{m} ; 5 microns | 5 m
\frac12 | \sin 30^\circ | \sin 30
x < 1e-19 | x < 10^{-19} | x < 2e-19
10\%, 20\% | 20\%, 10\% | 10\%
5 | 5th ; \approx 5 ; \text{The area is } 5 ; 5 \, \Omega | 2 3 ; not 5 ; less than 5 ; x > 5 ; \pm 5 ; 5 hours 30 minutes
2024-03-05 | 2024-03-05 | 2016
3,5 | 3.5 ; 3,5 ; \frac72 ; 5, 3 | 35 ; 3 ; 5
0,125 | 0.125 ; 1/8 | 125
1.250,5 | 1250.5 ; 1,250.5 | 1.25 ; 5
1.250.000 | 1250000 | 1.25
-3,50 € | -3.5 | 3.5
12,5 % | 12.5\% ; 0.125 | 125
1<no-break>250 | 1250 ; 1,250 | 250 ; 251
1<no-break>250,75 | 1250.75 | 1250
""".replace("<no-break>", "\u00a0")

FORMS = ["So \\boxed{{{}}}.", "Of 7 ways, 3 fail.\nAnswer: {}", "7 <answer>{}</answer>", "**Answer:** **{}**"]


@pytest.fixture(scope="module")
def grader():
    return MathGrader()


@pytest.mark.parametrize("line", VALUES.strip().splitlines(), ids=lambda line: line.split(" | ")[0])
def test_values_are_compared_whole_in_each_form_of_answer(grader, line):
    gold, rights, wrongs = line.split(" | ")
    cases = [(item, True) for item in [gold, *rights.split(" ; ")]]
    cases += [(item, False) for item in wrongs.split(" ; ")]
    replies = [(form.format(answer), is_right) for answer, is_right in cases for form in FORMS]
    assert [reply for reply, is_right in replies if grader.is_right(gold, reply) != is_right] == []


@pytest.mark.parametrize(
    "reply",
    [
        r"\boxed{4}. That is wrong. \boxed{9}",
        r"$\boxed{4}$, no, wait: $\boxed{9}$",
        "\\boxed{4}\n\\boxed{9}",
        "\\boxed{4} is wrong.\nAnswer: 9",
        "Answer: 4\nNo.\n\\boxed{9}",
        r"<answer>4</answer> Rather <answer>\boxed{9}</answer>",
        "<answer>\nThe answer is 9.\n</answer> It took 4 steps.",
        "4 is near. <answer>9",
        r"<think>\boxed{4}</think>It is 9.",
        r"so \boxed{4}</think>9",
        r"[THINK]\boxed{4}[/THINK]9",
        r"\boxed{9}. I was to use \boxed{}, for all 4 parts.",
        "\\boxed{9}\nAnswer: see the box above.",
        r"\boxed{\boxed{9}}",
        r"$\boxed 9$ of 4",
        "**Final Answer**\n\\[\n9\n\\]\nIt took 4 steps.",
        "Final Answer: The final answer is $9$. I hope it is correct.",
        "The answer is **9**, because 13 - 9 = 4.",
        "The answer is 9 eggs in 4 days.",
        "Answer: 9 (after 4 days)",
        "Answer: After 4 days she has $9.",
        "She had $4 and now has $9.",
        "From 4 we get \\(x = 9\\).",
        "5 + 4 = 9",
        "First 4\n9",
        "It costs 4 more.\n#### 9",
        "9<|endoftext|>",
        '{"answer": "9", "steps": 4}',
        "The answer is 9!",
        "The answer is 4. Wait, it is 9",
        "Answer: 4. Sorry, I meant 9.",
        "The answer is 4.\nWait, I made a mistake. 3 * 3 = 9.\nShe makes $9.",
        "The answer is 9. Wait, let me check: 13 - 9 = 4. So the answer is correct.",
        "The answer is 9.\nI hope this answer is helpful!",
        "To check that the answer is correct, we add.\n4 + 5 = 9",
        "The answer is as follows:\n2 + 2 = 4\nShe makes 9 dollars.",
        "Answer: Let's think step by step.\n2 + 2 = 4\nSo she makes $9.",
        "Answer:\nShe has 2 + 2 = 4 eggs.\nShe makes 4 + 5 = 9 dollars.",
        "Answer:\nShe has 4 + 5 = 9 eggs.\nCheck: 9 - 5 = 4",
        "So 4 #### 9",
        "#### 9 dollars\nThat took 4 steps.",
        "Answer:\n- 9",
        "\u5979\u6709\u4e86 4\uff0c\u5171\u67099\u5143\u3002",
    ],
)
def test_only_the_final_answer_counts(grader, reply):
    assert (grader.is_right("9", reply), grader.is_right("4", reply)) == (True, False)


@pytest.mark.parametrize(
    "reply",
    [
        r"<think>\boxed{9}",
        r"<think>\boxed{9}</think>",
        r"<think>\boxed{9}</think>I do not know.",
        r"<think>a</think> <think>Answer: 9",
        r"\boxed{4} or \boxed{9}",
        r"\boxed{9}, no: \boxed{\frac{1",
        "Perhaps 4, or 9.",
        "Answer: 9 or 4",
        "",
    ],
)
def test_no_answer_or_two_earn_nothing(grader, reply):
    assert not grader.is_right("9", reply)


# Each line is: a question | its gold | right answers | wrong answers.
QUESTIONS = r"""
What is 2 + 3? I need it now. | 5 | 5.0 ; 3 + 2 = 5 ; x = 5 | 3 + 2 ; 4 + 1 ; 2 + 3 + 0 ; 10/2 ; x = 3 + 2
Fill in: 12 x 4 = ? | 48 | 48 ; \approx 48 ; 48 = 12 \times 4 ; (48) ; 12 \times 4 \approx 48 | 4 \times 12 ; 4(12) ; (4)(12) ; 12 x 4
1) 2+3 | 5 | 5 | 2+3
<question>2+3</question> | 5 | 5 | 2+3
{"expr": "2+3"} | 5 | 5 | 2+3
Write $4^5$ as a power of 2. | 1024 | 2^{10} | 4^5
Compute $1/6 + 1/6$. | \frac13 | 0.\overline{3} ; \frac26 | 1/6 + 1/6
Find $\sin 45^\circ$. | 0.707107 | \frac{\sqrt2}{2} | \sin 45^\circ
Compute $\binom{8}{2}$. | 28 | 28 ways | \binom{8}{2} ; \binom{8}{6} ; \frac{8!}{2!6!}
Add $\frac12 + \frac13$. | \frac{5}{6} | 5/6 ; 0.833333 ; \frac{10}{12} | \frac13 + \frac12
Simplify $\sqrt{20}$. | 2\sqrt{5} | \sqrt5 \cdot 2 | \sqrt{20}
Factor $x^2 - 1$. | (x-1)(x+1) | (1+x)(x-1) | x^2 - 1 ; -1 + x^2
How many subsets has a set of $n = 10$ items? | 1024 | 2^{10} | 2^9
One coin shows heads with chance $\frac12$. And tails? | 0.5 | \frac12 ; 1/2 | 1
Solve $2x + 1 = 3$, and add 2. | 3 | 1 + 2 = 3 | 2x + 1 = 3
If $x = 1$, what is $2x + 1$? | 3 | 2x + 1 = 3 | 2x + 1
A number and its cube add up to 30. Find $x$. | 3 | x = 3 ; 1 x 3 = 3 ; 3x = 3(1) = 3 | 2x+1=3 ; x^2 = 3 ; \frac{x}{2} = 3
Find the square of the radius. | 25 | r^2 = 25 | r = 5
If $x + 1/x = 3$, then $x^2 + \frac{1}{x^2} = ?$ | 7 | x^2 + x^{-2} = 7 | x + 1/x = 3
Which is larger, $2^{10}$ or $10^3$? | 1024 | 2^{10} | 10^3
Convert the angle $60^\circ$ to circular measure. | \frac{\pi}{3} | \pi/3 | 60^\circ
How many days until it is full? | 18 | at least 18 | 17
How many buses are needed? | 18 | at least 18 | at least 17
Find the angle at the centre of a circle of radius 1. | \frac{\pi}{2} | 90° | 90
Find the area of a circle of radius 1. | \pi | \pi | 180^\circ
Find the area of a sector with angle 90° and radius 2. | \pi | \pi | 180^\circ
Give the angle $90^\circ$ in rad. | \frac{\pi}{2} | \pi/2 | 90^\circ
What is the fewest buses that will do? | 18 | at least 18 | at least 17
Find the angle in radians. | \frac{\pi}{2} | \pi/2 | 90°
Find the angle, in degrees. | 90^\circ | 90 | \pi/2
"""


@pytest.mark.parametrize("line", QUESTIONS.strip().splitlines(), ids=lambda line: line.split(" | ")[0])
def test_an_answer_must_do_what_the_question_asks(grader, line):
    question, gold, rights, wrongs = line.split(" | ")
    answers = [*rights.split(" ; "), *wrongs.split(" ; ")]
    paid = [item for item in answers if grader.is_right(gold, FORMS[0].format(item), question)]
    assert paid == rights.split(" ; ")


@pytest.mark.parametrize(
    ("question", "gold", "reply", "is_right"),
    [
        ("How many marbles has Anna?", "90", "Anna has 3x = 3 * 30 = 90 marbles.", True),
        ("How many marbles has Anna?", "90", "Answer: Anna has 3x = 90", True),
        ("How many buses does she need?", "18", "She needs at least 18 buses.", True),
        ("How many pens does he get for $9?", "18", "He can buy at most 18 pens.", True),
        ("How many pens does he get for $9?", "18", "Answer: He can buy at most 18 pens.", True),
        ("What is 12 x 4?", "48", "The result is (48).", True),
        ("How many cells has it?", "16", "The area of the 4x4 grid", False),
    ],
)
def test_a_sentence_is_read_for_the_value_that_it_states(grader, question, gold, reply, is_right):
    assert grader.is_right(gold, reply, question) == is_right


def test_boxes_that_are_joined_are_one_answer(grader):
    assert grader.is_right("1,-2", r"So $x = \boxed{-2}$ or $x = \boxed{1}$.")


def test_a_number_is_right_and_its_neighbours_wrong_at_any_size(grader):
    draw = random.Random(0)
    for _ in range(20):
        digits, power = draw.randint(101, 998), draw.randint(-40, 40)
        gold = f"{digits / 100}e{power}"
        assert grader.is_right(gold, rf"\boxed{{{digits} \times 10^{{{power - 2}}}}}")
        assert not grader.is_right(gold, rf"\boxed{{{(digits + 1) / 100}e{power}}}")


@pytest.mark.parametrize(
    "gold", ["#DIV/0!", "N/A", "nan", r"\frac{1}{", "First take three from 12, which leaves 9"]
)
def test_a_gold_that_cannot_be_read_is_named(grader, gold):
    with pytest.raises(ValueError, match="cannot be read as mathematics") as error:
        grader.is_right(gold, "9")
    assert repr(gold) in str(error.value)


def test_options_widen_the_tolerance_and_settle_the_comma():
    assert [MathGrader(rel_tol=0.01).is_right("4.5e33", item) for item in ("4.52e33", "4.6e33")] == [1, 0]
    comma, point = MathGrader(decimal_comma=True), MathGrader(decimal_comma=False)
    for gold, by_comma, by_point in [
        ("3,5", "3.5", "5, 3"),
        ("1,250", "1.25", "1250"),
        ("1.250", "1250", "1.25"),
    ]:
        assert [comma.is_right(gold, item) for item in (by_comma, by_point)] == [1, 0]
        assert [point.is_right(gold, item) for item in (by_comma, by_point)] == [0, 1]
    assert Math(decimal_comma=True)._grade(1.125, "1.125") == 1


@needs_shared
def test_math500s_golds_are_right_in_each_form_and_planted_answers_wrong(grader):
    assert shortfalls(tally(math500_cases(SHARED / "data/math500"), grader.is_right)) == []


def said(text):
    return [[{"role": "assistant", "content": text}]]


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("The answer is C.", "C"),
        (r"\boxed{C: the cell wall}", "C"),
        (r"\boxed{\text{(C) Vitamin D}}", "C"),
        ("c", "C"),
        ("Answer: (c)", "C"),
        ("**C**", "C"),
        ("C. Both A and B", "C"),
        ("<answer>C</answer>", "C"),
        ("A is wrong, and so is B.\n**Answer: C**", "C"),
        ("I think the correct option is (C), because A is too small.", "C"),
        ("The answer is C, not B.", "C"),
        ("The answer is C. Option A is wrong.", "C"),
        ("A plant has one, so I choose C.", "C"),
        ("<think>The answer is B.</think>C", "C"),
        ("The answer is A because it is rigid.", "A"),
        ("Answer: I", "I"),
        ("The answer is B. Wait, it is C.", "C"),
        ("The answer is B.\nActually, no: C is right.", "C"),
        ("The answer is (C).\nI hope this answer is helpful.", "C"),
        ("The answer is B because C is wrong.", "B"),
        ("Answer: A. E. coli", "A"),
        ("Answer: B) C. difficile", "B"),
        ("Option D", "D"),
        ("I would go with D.", "D"),
        ("It's probably D", "D"),
        ("The data support **D**.", "D"),
        ("D) Vitamin D", "D"),
        *[(f"The answer is {word} D.", "D") for word in ("indeed", "just", "still", "in fact", "Compound")],
        ("The answer is indeed **D**.", "D"),
        ("Statement D is correct.", "D"),
        ("The evidence supports D.", "D"),
        ("However D is correct", "D"),
        ("Die Antwort ist D", "D"),
        ("Vitamin D", None),
        (r"\boxed{\text{Hepatitis B}}", None),
        ("The answer is vitamin C.", None),
        ("The answer is B or C.", None),
        ("The answer is C. Or D.", None),
        (r"\boxed{A, C}", None),
        (r"\boxed{A} or \boxed{C}", None),
        ("(A) and (C)", None),
        ("A. B. C. D.", None),
        ("A) a wall\nC) a membrane", None),
        ("C: the cell wall, or D: the nucleus", None),
        ("The answer is not C.", None),
        ("The answer is a wall.", None),
        ("A cell has a wall.", None),
        ("I do not know.", None),
        ("<think>The answer is C.", None),
    ],
)
def test_choice_pays_for_the_one_option_that_is_named(reply, letter):
    assert [gold for gold in "ABCDI" if Choice()(said(reply), [gold]) == [1]] == [letter] * bool(letter)


@pytest.mark.parametrize("gap", ["\n", " "])
def test_choice_pays_for_a_name_only_if_the_option_of_its_letter_has_it(gap):
    question = gap.join(["Which one?", "A) Vitamin B", "B) Iron", "C) Lack of vitamin C", "D) Vitamin A"])
    prompts = [[{"role": "user", "content": question}]]
    paid = [gold for gold in "ABCD" if Choice()(said(f"Vitamin {gold}"), [gold], prompts=prompts) == [1]]
    assert paid == ["C"]


def test_choice_reads_golds_as_they_are_published():
    for gold in ["C", "c", "(C)", "C. the cell wall", r"\boxed{C}", ["A", "C"]]:
        assert Choice()(said("C"), [gold]) == [1]
    assert Choice(first_number=0)(said("C"), [2]) == Choice(first_number=1)(said("C"), ["3"]) == [1]
    with pytest.raises(ValueError, match=r"'2'. Set options.first_number"):
        Choice()(said("C"), [2])
    with pytest.raises(ValueError, match="'the cell wall'"):
        Choice()(said("C"), ["the cell wall"])


def test_exact_match_skips_reasoning_and_takes_a_no_break_space_for_a_space():
    assert ExactMatch()(said("<think>Hm.</think>\n1 250"), ["1\u00a0250"]) == [1]
    assert ExactMatch()(said("<think>1 250"), ["1 250"]) == [0]
