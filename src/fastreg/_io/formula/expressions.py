"""The syntax trees of a formula's factors. Only the functions listed here can occur in one."""

import ast
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

MAX_DEPTH = 100
MAX_DEGREE = 30
MAX_SPLINE_COLUMNS = 1_000
_MAX_LENGTH = 10_000

QUOTED = r"""`[^`]*`|"[^"]*"|'[^']*'"""
_TOKEN = re.compile(
    rf"(?P<quoted>{QUOTED})|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
    r"|(?P<name>[\w.]+)|%%|%/%|&&?|\|\|?|!=?|[\^#~\n]"
)
# The replacements have R's precedence, except those marked with ~, which bind tighter than * in R.
_PYTHON_SYMBOLS = {"%%": "%~", "%/%": "//~"}
_PYTHON_SYMBOLS |= {"^": "**", "!": " not ", "!=": "!=", "#": "?", "~": "?", "\n": " "}
_PYTHON_SYMBOLS |= {"&": " and ", "&&": " and ", "|": " or ", "||": " or "}
_PYTHON_SYMBOLS |= {word: word for word in ("and", "or", "not", "True", "False")}
_PYTHON_SYMBOLS |= {"TRUE": "True", "FALSE": "False", "np.pi": f" {math.pi} "}
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "modulo",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "less",
    ast.GtE: "less_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.And: "and",
    ast.Or: "or",
}
LOGICAL_OPERATORS = frozenset(("less", "less_equal", "equal", "not_equal", "and", "or", "is_level"))
FUNCTIONS = ("log", "log1p", "log2", "log10", "exp", "sqrt", "abs", "sin", "cos")
SMOOTH_OPTIONS: dict[str, dict[str, Any]] = {
    name: {"k": None, "bs": "ps", "by": None, "lower_bound": None, "upper_bound": None}
    for name in ("s", "te")
}
_SPLINE_OPTIONS = {"df": None, "knots": None, "lower_bound": None, "upper_bound": None}
_OPTIONS: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("I", *FUNCTIONS)},
    "C": {"reference": None},
    "factor": {"reference": None},
    "center": {},
    "scale": {},
    "poly": {"degree": 1, "raw": False},
    "bs": {"df": None, "knots": None, "degree": 3} | _SPLINE_OPTIONS,
    "ns": _SPLINE_OPTIONS,
    "offset": {},
    **SMOOTH_OPTIONS,
}
"""Each function's options in positional order, with their defaults."""
BASES = ("poly", "bs", "ns")
_OUTERMOST_FUNCTIONS = ("C", "factor", "offset", *BASES, *SMOOTH_OPTIONS)
_DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10"), "A logarithm needs a positive value. "),
    **dict.fromkeys(("divide", "floor_divide", "modulo"), "A divisor must not be 0. "),
    "log1p": "log1p needs a value above -1. ",
    "sqrt": "sqrt needs a value of 0 or more. ",
}


@dataclass(frozen=True)
class Expression:
    """An operator and its arguments. Two spellings of one expression are equal."""

    operator: str
    """"variable", "constant", "is_level", an operator's name or a function's."""
    arguments: tuple[Expression, ...] = ()
    value: Any = None
    """A variable's name, a constant, the text that "is_level" tests, or a function's options."""
    text: str = field(default="", compare=False)
    """The formula's spelling, if this is a whole factor."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.value)

    @property
    def is_stateful(self) -> bool:
        """Whether this call has numeric parameters to learn from the rows."""
        if self.operator in ("bs", "ns"):
            options = self.options
            has_bounds = None not in (options["lower_bound"], options["upper_bound"])
            return not has_bounds or count_quantile_knots(self) > 0
        is_orthogonal = self.operator == "poly" and not self.options["raw"]
        return is_orthogonal or self.operator in ("center", "scale")

    def walk(self) -> Iterator[Expression]:
        """This expression and its descendants, each after its arguments."""
        for argument in self.arguments:
            yield from argument.walk()
        yield self

    @property
    def variables(self) -> tuple[str, ...]:
        if self.operator == "variable":
            return (self.value,)
        return tuple(dict.fromkeys(x.value for x in self.walk() if x.operator == "variable"))


def create_variable(name: str) -> Expression:
    return Expression("variable", (), name, name)


def count_quantile_knots(spline: Expression) -> int:
    """The number of interior knots that ``df`` requests."""
    options = spline.options
    return 0 if options["df"] is None else options["df"] - options.get("degree", 1)


def parse_expression(text: str) -> Expression:
    """One factor: a name in backticks, or a call of a listed function. No code is run."""
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"A factor of formula has {len(text):,} characters; the limit is 10,000.")
    try:
        expression = _Converter(text).convert_factor()
    except ValueError as error:
        raise ValueError(f"formula has the invalid factor {text!r}: {error}.") from None
    name = expression.value if text[0] == "`" else " ".join(text.split())
    return Expression(expression.operator, expression.arguments, expression.value, name)


class _Converter:
    """Converts text to Python's syntax tree, and that to an ``Expression``.

    Names and strings are replaced by placeholders, since a column may be called ``class``.
    """

    def __init__(self, text: str) -> None:
        self._tokens: list[str] = []
        self._source = _TOKEN.sub(self._replace_token, text)

    def _replace_token(self, match: re.Match[str]) -> str:
        token = match[0]
        if match["number"] or token in _PYTHON_SYMBOLS:
            return _PYTHON_SYMBOLS.get(token, token)
        self._tokens.append(token)
        return f" _{len(self._tokens) - 1} "

    def convert_factor(self) -> Expression:
        try:
            tree = ast.parse(self._source.strip(), mode="eval").body
        except SyntaxError, RecursionError, MemoryError:
            raise ValueError("its syntax is invalid, or it is nested too deeply") from None
        return self._convert(tree, 0)

    def _get_token(self, node: ast.AST) -> str:
        return self._tokens[int(node.id[1:])] if isinstance(node, ast.Name) else ""

    def _is_text(self, node: ast.AST) -> bool:
        return self._get_token(node).startswith(("'", '"'))

    def _convert(self, node: ast.AST, depth: int) -> Expression:
        if depth > MAX_DEPTH:
            raise ValueError(f"its operations are nested more than {MAX_DEPTH} deep")
        depth += 1
        match node:
            case ast.Name() if not self._is_text(node):
                return create_variable(self._get_token(node).strip("`"))
            case ast.Constant(value=int() | float() as value):
                return _create_constant(value)
            case ast.UnaryOp(op=ast.UAdd() | ast.Invert()):
                return self._convert(node.operand, depth)
            case ast.UnaryOp(op=ast.USub()):
                operand = self._convert(node.operand, depth)
                return Expression("multiply", (_create_constant(-1), operand))
            case ast.UnaryOp(op=ast.Not()):
                return _negate(self._convert(node.operand, depth))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                left, right = self._convert(node.left, depth), self._convert(node.right, depth)
                if not _is_nested_in_product(node):
                    return Expression(_OPERATORS[type(node.op)], (left, right))
                inner = Expression(_OPERATORS[type(node.op)], (left.arguments[1], right))
                return Expression(left.operator, (left.arguments[0], inner))
            case ast.BoolOp(values=[first, *others]):
                rest = others[0] if len(others) == 1 else ast.BoolOp(node.op, others)
                operands = self._convert(first, depth), self._convert(rest, depth)
                return Expression(_OPERATORS[type(node.op)], operands)
            case ast.Compare(ops=[operator]) if type(operator) in _OPERATORS:
                return self._convert_comparison(node.left, operator, node.comparators[0], depth)
            case ast.Call(func=ast.Name()):
                return self._convert_call(node, depth)
        raise ValueError(
            "a factor may hold only columns, numbers, arithmetic, comparisons of two values, and "
            f"the functions {', '.join(_OPTIONS)}"
        )

    def _convert_comparison(
        self, left: ast.AST, operator: ast.AST, right: ast.AST, depth: int
    ) -> Expression:
        if isinstance(operator, ast.Gt | ast.GtE) or self._is_text(left):
            left, right = right, left
        first = self._convert(left, depth)
        if not self._is_text(right):
            return Expression(_OPERATORS[type(operator)], (first, self._convert(right, depth)))
        if first.operator != "variable" or not isinstance(operator, ast.Eq | ast.NotEq):
            raise ValueError("text can only be compared with a column, by == or !=")
        test = Expression("is_level", (first,), self._get_token(right)[1:-1])
        return test if isinstance(operator, ast.Eq) else _negate(test)

    def _convert_call(self, node: ast.Call, depth: int) -> Expression:
        written = self._get_token(node.func)
        name = written.removeprefix("np.") if written[3:] in FUNCTIONS else written
        if name not in _OPTIONS:
            raise ValueError(f"{written!r} is not one of the functions {', '.join(_OPTIONS)}")
        if name in _OUTERMOST_FUNCTIONS and depth > 1:
            raise ValueError(f"{name}() must be a whole factor, not part of an expression")
        if not node.args:
            raise ValueError(f"{name}() needs a column as its first argument")
        if name in SMOOTH_OPTIONS:
            return self._convert_smooth(name, node)
        argument = self._convert(node.args[0], depth)
        if name == "I":
            return argument
        options, keys = dict(_OPTIONS[name]), list(_OPTIONS[name])
        given = list(zip(keys, node.args[1:], strict=False))
        given += [(self._get_token(ast.Name(x.arg)), x.value) for x in node.keywords if x.arg]
        names = {key for key, _ in given}
        if not names <= options.keys() or len(names) != len(node.args) + len(node.keywords) - 1:
            accepted = f" and the options {', '.join(keys)}" if keys else ""
            raise ValueError(f"{name}() takes only one expression{accepted}")
        options |= {key: self._read_literal(value, key) for key, value in given}
        _validate_options(name, options)
        if name in ("C", "factor") and any(x.is_stateful for x in argument.walk()):
            raise ValueError(f"{name}() cannot hold center() or scale()")
        return Expression("C" if name == "factor" else name, (argument,), tuple(options.items()))

    def _convert_smooth(self, name: str, node: ast.Call) -> Expression:
        """Its arguments are the covariates, then any ``by``, whose option becomes True."""
        options, arguments = dict(SMOOTH_OPTIONS[name]), list(node.args)
        for keyword in node.keywords:
            if (key := keyword.arg and self._get_token(ast.Name(keyword.arg))) not in options:
                raise ValueError(f"{name}() takes only the options {', '.join(options)}")
            if key == "by":
                arguments.append(keyword.value)
            options[key] = key == "by" or self._read_literal(keyword.value, key, name == "te")
        factors = []
        for argument in arguments:
            factor = self._convert(argument, 0)
            if factor.operator in ("offset", *BASES, *SMOOTH_OPTIONS):
                raise ValueError(f"{name}() cannot hold {factor.operator}()")
            text = re.sub(
                r"_(\d+)", lambda match: self._tokens[int(match[1])], ast.unparse(argument)
            )
            factors.append(replace(factor, text=factor.text or text))
        return Expression(name, tuple(factors), tuple(options.items()))

    def _read_literal(self, node: ast.AST, key: str, allows_list: bool = False) -> Any:
        allows_list |= key == "knots"
        item_name = "a knot" if key == "knots" else key
        match node:
            case ast.Name() if self._is_text(node):
                return self._get_token(node)[1:-1]
            case ast.Constant(value=int() | float() as value):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
                return -value
            case ast.List(elts=items) | ast.Tuple(elts=items) if allows_list:
                return tuple(self._read_literal(item, item_name) for item in items)
            case ast.Call(args=items) if allows_list and self._get_token(node.func) == "c":
                return tuple(self._read_literal(item, item_name) for item in items)
        raise ValueError(f"{key} must be written out, as a number, True, False or quoted text")


def _is_nested_in_product(node: ast.BinOp) -> bool:
    """Whether this is the %% or %/% of ``a * b %% c``, which R reads as ``a * (b %% c)``."""
    while isinstance(getattr(node.right, "op", None), ast.Invert):
        # A parenthesized operand starts after its operation does.
        if not isinstance(node.left, ast.BinOp) or node.left.col_offset > node.col_offset:
            return False
        node = node.left
        if isinstance(node.op, ast.Mult | ast.Div):
            return True
    return False


def is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= math.nextafter(math.inf, 0)


def _create_constant(value: float) -> Expression:
    if not is_finite_number(value):
        raise ValueError("a number in it is too large for float64")
    return Expression("constant", (), float(value))


def _negate(expression: Expression) -> Expression:
    return Expression("equal", (expression, _create_constant(0)))


def _validate_options(function: str, options: dict[str, Any]) -> None:
    """Check the options of a basis, and sort its knots."""
    for key, limit in (("degree", MAX_DEGREE), ("df", MAX_SPLINE_COLUMNS)):
        low = options.get("degree", 1) if key == "df" else 1
        value = options.get(key)
        if value is not None and not (type(value) is int and low <= value <= limit):
            raise ValueError(f"{key} must be an integer from {low} to {limit:,}, not {value!r}")
    if not isinstance(options.get("raw", False), bool):
        raise ValueError(f"raw must be True or False, not {options['raw']!r}")
    if function not in ("bs", "ns"):
        return
    knots = options["knots"]
    knots = () if knots is None else knots if isinstance(knots, tuple) else (knots,)
    if knots and options["df"] is not None:
        raise ValueError("give df or knots, not both")
    bounds = [x for x in (options["lower_bound"], options["upper_bound"]) if x is not None]
    if not all(map(is_finite_number, [*knots, *bounds])) or len(knots) > MAX_SPLINE_COLUMNS:
        raise ValueError(f"knots (at most {MAX_SPLINE_COLUMNS:,}) and bounds must be numbers")
    options["knots"] = tuple(sorted(map(float, knots)))


def describe_domain_error(name: str, factors: Iterable[Expression], row: int) -> str:
    """The message for a product of ``factors`` that is not finite, though no value is missing."""
    nodes = [node for factor in factors for node in factor.walk()]
    rules = dict.fromkeys(_DOMAINS[x.operator] for x in nodes if x.operator in _DOMAINS)
    columns = dict.fromkeys(repr(x.value) for x in nodes if x.operator == "variable")
    return (
        f"The term {name!r} of formula is infinite or undefined at row {row}. "
        f"{''.join(rules)}Check that row of {', '.join(columns) or 'X'}."
    )
