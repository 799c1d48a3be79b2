"""Finding the words that a shell script passes to `pretrain_*.py`, by reading it. Nothing in the script is run.

A value that only running it could tell, such as `$1` or a variable that an `if` sets, stays in its word as `$NAME`.
A flag that the variable NAME holds only under some condition becomes `--flag?NAME`.
"""

import ast
import operator
import re
from collections.abc import Iterator, Mapping
from itertools import dropwhile
from typing import NamedTuple

CONDITIONAL_MARK = "?"
# An expansion is $((arithmetic)), $(command), ${variable}, `command` or $variable.
_EXPANSION = r"""\$\(\(.*?\)\)+|\$\((?:[^()]|\([^()]*\))*\)|\$\{(?:[^{}]|\{[^{}]*\})*\}|`[^`]*`|\$[\w@*]\w*"""
_QUOTED = rf"""(?:"(?:{_EXPANSION}|\\.|[^"\\])*"|'[^']*'|\\.)"""
_REDIRECTION = rf"""[\d&]?[<>]+&?[ \t]*(?:{_EXPANSION}|{_QUOTED}|[^\s;&|()])*"""
_WORD = rf"""(?:{_EXPANSION}|(?!\\\n){_QUOTED}|[^\s;&|()"'`\\])+"""
_TOKEN = re.compile(rf"\\\n|#[^\n]*|{_REDIRECTION}|[\n;&|()]|{_WORD}", re.DOTALL)
_IGNORED_TOKEN = re.compile(r"\\\n\Z|#|[\d&]?[<>]")  # This matches a line continuation, a comment or a redirection.
_ASSIGNMENT = re.compile(r"\w+\+?=.*", re.DOTALL)
_WHOLE_VARIABLE = re.compile(r'"?\$\{?(?P<name>\w+)(\[[@*]\])?\}?"?')
_VARIABLE_WITH_DEFAULT = re.compile(r"\$\{?(?P<name>[\w@*]+)(?:\[[@*]\])?(?::?[-=](?P<default>.*?))?\}?", re.DOTALL)
_TRAINING_PROGRAM = re.compile(r"(.*/)?pretrain(?!_(bert|t5|ict|mamba|hybrid|retro|vi|vlm))\w*\.py")
_BLOCK_OPENERS = ("if", "case", "for", "while", "until", "{")
_BLOCK_CLOSERS = ("fi", "esac", "done", "}")
_LEADING_KEYWORDS = ("then", "else", "do", "{", "export", "readonly", "local", "declare", "-a")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}

# The value of a variable is kept as a list of words.
Variables = Mapping[str, list[str]]


class _ShellCommand(NamedTuple):
    words: list[str]  # The elements of an array follow its `NAME=`.
    is_conditional: bool  # This is true if `&&` or `||` comes before the command.


def training_words(script: str, given: Mapping[str, str]) -> list[list[str]]:
    """Return the arguments of every distinct call of a training program.

    The variables that are `given` keep their values, whatever the script assigns to them.
    """
    variables = {name: _split_words(value) for name, value in given.items()}
    block_depth = 0
    calls = []
    for words, is_conditional in _commands(script):
        if words[0] in _BLOCK_OPENERS:
            block_depth += 1
        elif words[0] in _BLOCK_CLOSERS:
            block_depth -= 1
        words = list(dropwhile(lambda word: word in _LEADING_KEYWORDS, words))
        if not words or words[0] == "echo":
            continue
        assignments = _assignments(words)
        for assignment in assignments:
            name, value = _evaluate_assignment(assignment, variables)
            if block_depth or is_conditional:
                value = _merge_branches(name, variables.get(name, []), value)
            if name not in given:
                variables[name] = value
        if not assignments:
            words = _expand_words(words, variables)
            calls += [words[index + 1 :] for index, word in enumerate(words) if _TRAINING_PROGRAM.fullmatch(word)]
    calls_with_flags = [call for call in calls if any(word.startswith(("--", "$")) for word in call)]
    return [list(call) for call in dict.fromkeys(map(tuple, calls_with_flags))]


def _commands(script: str) -> Iterator[_ShellCommand]:
    """Split a script into its simple commands."""
    words: list[str] = []
    in_array = False
    is_conditional = False
    for token in [*_TOKEN.findall(script), "\n"]:
        if token == "(" and words and words[-1].endswith("="):
            in_array = True
        elif token in "\n;&|()":
            if token == ")":
                in_array = False
            if words and not in_array:
                yield _ShellCommand(words, is_conditional)
                words = []
                is_conditional = token in "&|"
        elif not _IGNORED_TOKEN.match(token):
            words.append(token)


def _assignments(words: list[str]) -> list[list[str]]:
    """Split a command into the words of its assignments. A command that does anything else has none."""
    if words[0].endswith("="):  # An array's elements may follow.
        return [words] if _ASSIGNMENT.fullmatch(words[0]) else []
    if all(_ASSIGNMENT.fullmatch(word) for word in words):
        return [[word] for word in words]
    return []


def _evaluate_assignment(words: list[str], variables: Variables) -> tuple[str, list[str]]:
    """Return the name of the variable that `NAME=...` or `NAME+=...` assigns, and its new value."""
    target, _, first_word = words[0].partition("=")
    name = target.removesuffix("+")
    value = _expand_words([word for word in (first_word, *words[1:]) if word], variables)
    if target.endswith("+"):
        value = variables.get(name, []) + value
    return name, value


def _merge_branches(name: str, before: list[str], after: list[str]) -> list[str]:
    """Return the words of a variable to which `after` may or may not have been assigned, with the uncertain marked.

    If the assignment only extends the value `before`, those first words are certain.
    """
    if not any(word.startswith("--") for word in before + after):
        return [f"${name}"]
    if before and after[: len(before)] == before:
        certain = before
        branches = [after[len(before) :]]
    else:
        certain = []
        branches = [before, after]
    # A branch that does not start with a flag continues the values of an earlier one, so its flags cannot be marked.
    if any(any(branch) and not branch[0].startswith("--") for branch in branches):
        return [*certain, f"${name}"]
    marked_flag = rf"\1{CONDITIONAL_MARK}{name}"
    return certain + [re.sub(r"^(--[\w-]+)(?==|$)", marked_flag, word) for branch in branches for word in branch]


def _expand_words(words: list[str], variables: Variables) -> list[str]:
    """Substitute the variables in words. A word that then holds several flags is split, even if it was quoted."""
    expanded = []
    for word in words:
        variable = _WHOLE_VARIABLE.fullmatch(word)
        if variable and variable["name"] in variables:
            expanded += variables[variable["name"]]
        else:
            expanded += _split_words(_substitute(word, variables))
    return expanded


def _split_words(text: str) -> list[str]:
    """Split a text that looks like a command line or a weighted list of paths, as scripts keep those in strings."""
    return text.split() if re.search(r"(^|\s)--\w|\.py\s|^\s*[\d.]+\s+\S", text) else [text]


def _substitute(text: str, variables: Variables) -> str:
    """Remove the quotes from a text, and replace the expansions whose values are known."""

    def replacement(match: re.Match[str]) -> str:
        source = match[0]
        if source.startswith('"'):
            return _substitute(source[1:-1], variables)
        if source.startswith("'"):
            return source[1:-1].replace("\n", "")
        if source.startswith("\\"):
            return source[1:].replace("\n", "")
        if source.startswith("$(("):
            return _calculate(_substitute(source[3:-2], variables), variables)
        variable = _VARIABLE_WITH_DEFAULT.fullmatch(source)
        if not variable:
            return "$(...)"
        if variable["name"] in variables:
            return " ".join(variables[variable["name"]])
        if variable["default"] is not None:
            return _substitute(variable["default"], variables)
        return "$" + variable["name"]

    return re.sub(f"{_EXPANSION}|{_QUOTED}", replacement, text, flags=re.DOTALL)


def _calculate(expression: str, variables: Variables) -> str:
    """Evaluate the integer arithmetic within `$((...))`. If that fails, the expansion stays, without its spaces."""

    def evaluate(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return int(_OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right)))
        return int(variables[node.id][0] if isinstance(node, ast.Name) else ast.unparse(node))

    try:
        return str(evaluate(ast.parse(expression.strip(), mode="eval").body))
    except (SyntaxError, LookupError, ValueError, ZeroDivisionError):
        return "$((" + "".join(expression.split()) + "))"
