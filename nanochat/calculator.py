"""The model's calculator: arithmetic, and counting in strings. It walks a syntax tree and never runs code.

The model writes <|python_start|>expression<|python_end|>, and is given <|output_start|>result<|output_end|>.
"""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from nanochat.data.tokenizer import Tokenizer

MAX_LENGTH = 500  # with no powers, this bounds the time and the size of the result
ARITHMETIC = re.compile(r"[0-9 *+\-/.()]+")
COUNTING = re.compile(r"[A-Za-z0-9 '\"().,_]*\.count\([A-Za-z0-9 '\"().,_]*")
THOUSANDS = re.compile(r"(?<![0-9.,])[1-9][0-9]{0,2}(,[0-9]{3})+(?![0-9,])")  # 1,000 is a number, and 1,5 is not
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
STRING_METHODS = ("count", "lower", "upper", "strip", "title", "capitalize", "casefold", "swapcase")


def answer_call(tokenizer: Tokenizer, response: list[int], drops_all_commas: bool = False) -> list[int]:
    """The output for the call that is open at the response's end. A call that fails, or was never opened, gets none."""
    special = tokenizer.special
    delimiters = (special["python_start"], special["python_end"])
    positions = [position for position, token in enumerate(response) if token in delimiters]
    if not positions or response[positions[-1]] != special["python_start"]:
        return []
    expression = tokenizer.decode(response[positions[-1] + 1 :])
    result = calculate(expression.replace(",", "") if drops_all_commas else expression)
    if result is None:
        return []
    return [special["output_start"], *tokenizer.encode(result), special["output_end"]]


def calculate(expression: str) -> str | None:
    """The result as text, or None if the expression is not one that it takes."""
    expression = expression.strip(" ")
    if not COUNTING.fullmatch(expression):  # in a string, every comma counts
        expression = THOUSANDS.sub(lambda number: number[0].replace(",", ""), expression)
    if len(expression) > MAX_LENGTH:
        return None
    if not (ARITHMETIC.fullmatch(expression) or COUNTING.fullmatch(expression)):
        return None
    try:
        tree = ast.parse(expression, mode="eval")
        return str(_evaluate(tree.body))
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError):
        return None


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() | str() as value):
            return value
        case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_evaluate(left), _evaluate(right))
        case ast.Call(func=ast.Attribute(value=text, attr=method), args=arguments) if method in STRING_METHODS:
            values = [_evaluate(argument) for argument in arguments]
            return getattr(str, method)(_evaluate(text), *values)
    raise ValueError(f"The calculator has no {type(node).__name__}.")
