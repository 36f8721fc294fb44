"""Reads in a script's source what ends the loops that it is in, to tell a counter that matters from one for logs."""

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from keepstep.attached import finding


@dataclass
class LoopEnds:
    limits: dict[str, float] = field(default_factory=dict)  # by variable: the number at which a test of it ends a loop
    ranges: list[str] = field(default_factory=list)  # the variables of the loops over a `range`
    has_test: bool = False  # some condition ends a loop


def loop_ends() -> LoopEnds:
    ends, variables = LoopEnds(), finding.script_variables()
    for frame in finding.script_frames():
        loops = _loops_around(frame.f_code.co_filename, frame.f_lineno)
        reset = {name for loop in loops for name in _assigned_in(loop)}
        for loop in loops:
            match loop:
                case ast.For(target=ast.Name(name), iter=ast.Call(func=ast.Name("range"))):
                    ends.ranges.append(name)
            for test in _ending_tests(loop):
                if not _is_switched_off(test, variables):
                    ends.has_test = True
                    ends.limits |= {name: limit for name, limit in _limits_in(test, variables) if name not in reset}
    return ends


def _loops_around(file: str, line: int) -> list[ast.For | ast.While]:
    try:
        tree = ast.parse("" if "site-packages" in file else "".join(linecache.getlines(file)))
    except SyntaxError:  # the file is not the one that is running
        return []
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]
    return [loop for loop in loops if loop.lineno <= line <= (loop.end_lineno or 0)]


def _assigned_in(loop: ast.For | ast.While) -> Iterator[str]:
    """The variables that the loop's body sets without reading them, as it does to a counter of each epoch's steps."""
    for node in (node for statement in loop.body for node in ast.walk(statement)):
        if isinstance(node, ast.For):
            yield from _names_in(node.target)
        elif isinstance(node, ast.Assign):
            yield from {name for target in node.targets for name in _names_in(target)} - _names_in(node.value)


def _ending_tests(loop: ast.For | ast.While) -> Iterator[ast.expr]:
    if isinstance(loop, ast.While):
        yield loop.test
    for node in ast.walk(loop):
        if isinstance(node, ast.If) and any(isinstance(statement, ast.Break | ast.Return) for statement in node.body):
            yield node.test


def _is_switched_off(test: ast.expr, variables: dict[str, Any]) -> bool:
    """As in `if args.dry_run: break` or `if args.max_steps and ...`, with that option not given."""
    conditions = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    options = [_value(each, variables) for each in conditions if isinstance(each, ast.Attribute)]
    return any(option is None or option is False or (type(option) is int and not option) for option in options)


def _limits_in(test: ast.expr, variables: dict[str, Any]) -> Iterator[tuple[str, float]]:
    if any(isinstance(node, ast.Mod) for node in ast.walk(test)):  # it tests an interval, as for an evaluation
        return
    for node in ast.walk(test):
        if isinstance(node, ast.Compare) and len(node.comparators) == 1:
            for counted, other in ((node.left, node.comparators[0]), (node.comparators[0], node.left)):
                limit = _value(other, variables)
                if type(limit) in (int, float) and limit > 0:
                    yield from ((name, limit) for name in _names_in(counted))


def _value(expression: ast.expr, variables: dict[str, Any]) -> Any:
    """The value of a constant, a variable, an attribute or a constant key. `...` for any other expression."""
    match expression:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return variables.get(name, ...)
        case ast.Attribute(owner, name):
            return getattr(_value(owner, variables), name, ...)
        case ast.Subscript(owner, ast.Constant(key)) if isinstance(mapping := _value(owner, variables), dict):
            return mapping.get(key, ...)
    return ...


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
