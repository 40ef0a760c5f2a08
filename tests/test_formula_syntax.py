"""Parsing formulas: terms, the fixed list of functions, limits and messages."""

import re
import subprocess
import sys

import pytest

from fastreg._io.formula.parser import parse_formula


def get_term_names(text, columns=()):
    formula = parse_formula(text).expand_dot(columns)
    return [":".join(factor.text for factor in term) for term in formula.terms]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y ~ a*b + c", ["a", "b", "c", "a:b"]),
        ("y ~ b:a + a:b + a + a", ["a", "b:a"]),
        ("y ~ (a + b + c)**2 - a:b", ["a", "b", "c", "a:c", "b:c"]),
        ("y ~ (a + b)^99", ["a", "b", "a:b"]),
        ("y ~ (a + b) / c", ["a", "b", "a:b:c"]),
        ("y ~ a + b %in% a", ["a", "a:b"]),
        ("log(y) ~ . - b", ["a", "c d"]),
        ("y ~ .^2 | b", ["a", "c d", "a:c d"]),
        ("y ~ `c d` + `(0, 5]`:`a~b`", ["c d", "(0, 5]:a~b"]),
        ("y ~ I(a^2) + I(a ** 2) + log(a) + np.log( a )", ["I(a^2)", "log(a)"]),
        (
            "y ~ Sepal.Length + log(class) + 2nd + größe",
            ["Sepal.Length", "log(class)", "2nd", "größe"],
        ),
        ("y ~ C(g, reference='(0, 5]') +\n a", ["C(g, reference='(0, 5]')", "a"]),
        ("y ~ {a + b}", ["I(a + b)"]),
        ("y ~ 1", []),
    ],
)
def test_terms(text, expected):
    assert get_term_names(text, ["y", "a", "b", "c d"]) == expected


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        *[(x, False) for x in ("a - 1", "0 + a", "-1 + a", "a + 0", "a + -1", "a * b - 1")],
        *[(x, True) for x in ("a", "1 + a", "a - 1 + 1", "a - 0", "I(a - 1)")],
    ],
)
def test_intercept(right, expected):
    assert parse_formula(f"y ~ {right}").has_intercept == expected


def test_parts_of_a_formula():
    formula = parse_formula("y + log(v) ~ x + [d + e ~ z * w] + offset(log(t)) | a + C(b) + c:f")
    assert [response.text for response in formula.responses] == ["y", "log(v)"]
    assert formula.roles == ("exogenous", *["endogenous"] * 2, *["instrument"] * 3)
    assert [offset.text for offset in formula.offsets] == ["offset(log(t))"]
    assert formula.absorbed == (("a",), ("b",), ("c", "f"))
    assert set(formula.variables) == set("yvxdezwtabcf")
    with pytest.raises(ValueError, match="Ridge cannot absorb"):
        formula.check_supported("Ridge")
    with pytest.raises(ValueError, match="GLM cannot fit the instruments"):
        formula.check_supported("GLM", absorbed=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a + b", "needs a ~"),
        ("y ~", "invalid"),
        ("y ~ a b", "invalid"),
        ("y ~ (a + b", "invalid"),
        ("y ~ (a + b]", "invalid"),
        ("y ~ log(a", "invalid"),
        ("y ~ `a", "invalid"),
        ("(y ~ a)", "invalid"),
        ("[y ~ a]", "needs a ~"),
        ("y ~ x | a | d ~ z", "'y ~ x + [d ~ z] | a'"),
        ("y ~ x + (d ~ z)", "'y ~ x + [d ~ z] | a'"),
        ("y ~ x | a | b", "misplaced |"),
        ("y ~ x * [d ~ z]", "misplaced ~"),
        ("y ~ x | log(a)", "After |"),
        ("y ~ x | 0", "cannot have 0 or 1"),
        ("y ~ x + [x ~ z]", "'x' in two roles"),
        ("y ~ y + x", "'y' in two roles"),
        ("y / n ~ x", "I(y / n)"),
        ("scale(y) ~ x", "as a response"),
        ("y ~ a^2", "I(x**2)"),
        ("y ~ (a + b)^c", "positive integer"),
        ("y ~ 2 * a", "I(2 * x)"),
        ("y ~ a:offset(b)", "a term of its own"),
        ("y ~ tanh(a)", "'tanh' is not one of the functions I, log, log1p"),
        ("y ~ I(open('file'))", "'open' is not one of the functions"),
        ("y ~ I(a[0])", "may hold only"),
        ("y ~ I((lambda: 1)())", "invalid factor"),
        ("y ~ I(a.sum())", "'a.sum' is not one of"),
        ("y ~ I(0 < a < 1)", "comparisons of two values"),
        ("y ~ I(a < 'b')", "by == or !="),
        ("y ~ log(poly(a, 2))", "a whole factor"),
        ("y ~ log(a, 10)", "takes only one expression"),
        ("y ~ C(g, ref='a')", "the options reference"),
        ("y ~ C(g, reference=a)", "must be written out"),
        ("y ~ poly(a, 31)", "from 1 to 30"),
        ("y ~ poly(a, 2.5)", "from 1 to 30"),
        ("y ~ bs(a, df=2)", "from 3 to 1,000"),
        ("y ~ bs(a, df=5, knots=[1])", "not both"),
        ("y ~ I(a * 1e999)", "too large"),
    ],
)
def test_invalid_formula_names_the_cause(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        parse_formula(text)


NAMES = [f"x{j}" for j in range(3000)]


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("a + " * 30_000 + "a", "the limit is 100,000"),
        ("(" * 101 + "a" + ")" * 101, "more than 100 deep"),
        ("a + b * (" * 60 + "a" + ")" * 60, "more than 100 deep"),
        ("a^" * 40_000 + "2", "more than 100 of the operators"),
        ("I(" + "-" * 5000 + "a)", "nested"),
        ("I(" + "a+" * 4000 + "a)", "nested"),
        ("I(" + "a+" * 6000 + "a)", "the limit is 10,000"),
        (f"({' + '.join(NAMES[:40])})**9", "20,000 terms"),
        (" * ".join(NAMES[:40]), "20,000 terms"),
        (f"({' * '.join(NAMES[:14])})**2", "500,000 products"),
    ],
    ids=range(10),
)
def test_formula_past_a_limit_is_refused(right, message):
    with pytest.raises(ValueError, match=message):
        parse_formula(f"y ~ {right}")


def test_long_sum_is_not_nesting():
    assert get_term_names("y ~ " + " + ".join(NAMES)) == NAMES


def test_formulaic_is_imported_on_first_use():
    code = "import sys, fastreg; sys.exit('formulaic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
