"""The lookups in a function's bytecode, such as `config.sizes[0]`, and what is done with each result.

Bytecode is read because source is often missing, and because a trace hook would displace debuggers and coverage. An
instruction that is not known here ends a lookup as `Use.READ`, so a new version of Python costs precision, not safety.
"""

import dis
import enum
import functools
from collections.abc import Hashable, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

_MAX_OPERAND_LENGTH = 64  # How many instructions to look ahead for the one that takes a value.
_REFLECTIVE = frozenset({"getattr", "hasattr", "vars", "asdict", "astuple"})
_CALLS_WITH_NAMESPACE = (("CALL", 2), ("CALL", 3))
_JUMPS = frozenset(dis.hasjrel)
_IGNORED = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN"})
_ALIASES = {
    "BINARY_SLICE": "BINARY_SUBSCR",
    "CONTAINS_OP": "COMPARE_OP",
    "DELETE_ATTR": "STORE_ATTR",
    "IMPORT_FROM": "LOAD_SUPER_ATTR",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": "LOAD_FAST_LOAD_FAST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_CLASSDEREF": "LOAD_DEREF",
    "LOAD_FROM_DICT_OR_DEREF": "LOAD_DEREF",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "PRECALL": "CALL",
}
_NAME_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")


class Scope(enum.Enum):
    """Where a lookup starts."""

    GLOBAL = enum.auto()
    CLOSURE = enum.auto()
    IMPORT = enum.auto()
    SELF = enum.auto()  # The first parameter.
    UNKNOWN = enum.auto()  # Any other local variable, or the result of an expression.


class Via(enum.Enum):
    ATTRIBUTE = enum.auto()
    OPTIONAL_ATTRIBUTE = enum.auto()  # `getattr` or `hasattr`, for which a missing one is an answer too.
    ANY_ATTRIBUTE = enum.auto()  # One whose name is computed.
    ITEM = enum.auto()
    GET = enum.auto()  # A method `get`, which for a dict gives an item.
    LENGTH = enum.auto()


class Use(enum.Enum):
    READ = enum.auto()  # Anything may happen to the value.
    PASS = enum.auto()  # The lookup goes on.
    INDEX = enum.auto()  # By a key that is computed.
    COMPARE = enum.auto()
    ADD_TO = enum.auto()  # `x += y`, or another augmented assignment.
    STORE = enum.auto()


class Step(NamedTuple):
    via: Via
    key: Any = None


class Access(NamedTuple):
    scope: Scope
    name: str
    steps: tuple[Step, ...]
    use: Use


_ANYTHING = Access(Scope.UNKNOWN, "", (Step(Via.ANY_ATTRIBUTE),), Use.READ)


class _Instruction(NamedTuple):
    """One that looks the same in each version of Python. `effect` is on the stack's depth, and None for a jump."""

    name: str
    argument: Any = None
    effect: int | None = None
    is_jump_target: bool = False


@functools.lru_cache(maxsize=4096)
def accesses_of(code: CodeType) -> tuple[Access, ...]:
    """With those of the functions and comprehensions that are defined inside it."""
    scopes = dict.fromkeys(code.co_freevars, Scope.CLOSURE)
    if code.co_argcount:
        scopes[code.co_varnames[0]] = Scope.SELF
    accesses = list(_accesses(code, scopes))
    if code.co_name == "__init__":  # It fills a new object.
        accesses = [it for it in accesses if not (it.scope is Scope.SELF and it.use is Use.STORE)]
    if not code.co_argcount or "super" in code.co_names or _assigns(code, code.co_varnames[0]):
        # The object goes on under another name, or the name comes to mean another object.
        accesses += [it._replace(scope=Scope.UNKNOWN) for it in accesses if it.scope is Scope.SELF]
        accesses.append(Access(Scope.SELF, "", (), Use.READ))
    return tuple(dict.fromkeys(accesses))


def _accesses(code: CodeType, scopes: Mapping[str, Scope]) -> Iterator[Access]:
    yield from _Reader(code, scopes)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _accesses(inner, {name: scopes[name] for name in inner.co_freevars if name in scopes})


def _assigns(code: CodeType, name: str) -> bool:
    return any(it.name in ("STORE_FAST", "STORE_DEREF") and it.argument == name for it in _instructions(code))


class _Reader:
    """Finds the accesses in one code object."""

    def __init__(self, code: CodeType, scopes: Mapping[str, Scope]) -> None:
        self._scopes = scopes
        self._code = list(_instructions(code))
        self._position = 0

    def __iter__(self) -> Iterator[Access]:
        while self._position < len(self._code):
            name, argument, *_ = self._at(0)
            if name in _NAME_LOADS:
                callee = self._at(-2 if self._at(-1).name == "PUSH_NULL" else -1)
                self._position += 1
                yield from self._lookup(self._scope_of(name, argument), argument, callee)
                continue
            if name in ("LOAD_ATTR", "STORE_ATTR") and not self._ends_augmented_assignment():
                yield from self._lookup(Scope.UNKNOWN, "", _Instruction(""), is_fresh=True)
                continue
            if name == "LOAD_SUPER_ATTR":
                yield Access(Scope.UNKNOWN, "", (Step(Via.ATTRIBUTE, argument),), Use.READ)
            elif name == "MATCH_CLASS":
                yield _ANYTHING
            elif name == "IMPORT_NAME":
                level, names = self._at(-2).argument, self._at(-1).argument
                module = "." * level + (argument if names else argument.partition(".")[0])
                yield Access(Scope.IMPORT, module, (), Use.READ)
            elif name in ("STORE_GLOBAL", "STORE_DEREF") and not self._ends_augmented_assignment():
                yield Access(self._scope_of(name, argument), argument, (), Use.STORE)
            self._position += 1

    def _lookup(self, scope: Scope, name: str, callee: _Instruction, is_fresh: bool = False) -> Iterator[Access]:
        """Reads the steps at the position. `callee` is the function whose first argument the result may be."""
        steps: list[Step] = []
        while is_fresh or not self._at(0).is_jump_target:
            is_fresh = False
            step, length, is_store = self._step()
            if step is None:
                break
            steps.append(step)
            self._position += length
            if is_store:
                yield Access(scope, name, tuple(steps), Use.STORE)
                return
        if scope is Scope.GLOBAL and name in ("eval", "exec") and self._consumer()[0][:2] in _CALLS_WITH_NAMESPACE:
            yield _ANYTHING  # The code sees only the namespace that it is given, which escapes.
            return
        last, argument = self._at(-1), self._at(self._at(0).name == "PUSH_NULL")
        if _is_reflective(last) and argument.name not in _NAME_LOADS:
            yield _ANYTHING
        is_argument = self._ends_argument() and not (steps and steps[-1].via is Via.GET)
        if is_argument and callee.name == "LOAD_GLOBAL" and (step := self._step_by(callee.argument)):
            steps.append(step)
        elif _is_reflective(callee):
            yield _ANYTHING
        yield Access(scope, name, tuple(steps), self._use())

    def _step(self) -> tuple[Step | None, int, bool]:
        """The step at the position, its number of instructions, and whether it stores."""
        first, second, third, fourth = map(self._at, range(4))
        if first.name in ("LOAD_ATTR", "STORE_ATTR"):
            if first[:2] == ("LOAD_ATTR", "get") and self._is_sole_key(1):
                return Step(Via.GET, second.argument), 1, False
            return Step(Via.ATTRIBUTE, first.argument), 1, first.name == "STORE_ATTR"
        if first[:2] == ("COPY", 1) and second.name == "LOAD_ATTR":  # The start of `x.name += y`.
            return Step(Via.ATTRIBUTE, second.argument), 2, False
        if _is_key(first) and not second.is_jump_target:
            if second.name in ("BINARY_SUBSCR", "STORE_SUBSCR"):
                return Step(Via.ITEM, first.argument), 2, second.name == "STORE_SUBSCR"
            if second[:2] == third[:2] == ("COPY", 2) and fourth.name == "BINARY_SUBSCR":  # Of `x[key] += y`.
                return Step(Via.ITEM, first.argument), 4, False
        return None, 0, False

    def _step_by(self, function: str) -> Step | None:
        """What a function such as `len` looks up in its first argument, which ends at the position."""
        if function == "len" and self._at(0).name == "CALL" and not self._at(0).is_jump_target:
            return Step(Via.LENGTH)
        if function in ("getattr", "hasattr") and self._is_sole_key(0):
            return Step(Via.OPTIONAL_ATTRIBUTE, self._at(0).argument)
        return Step(Via.ANY_ATTRIBUTE) if function in ("getattr", "hasattr", "vars") else None

    def _use(self) -> Use:
        """What the instruction that takes the value on top of the stack does with it."""
        consumer, is_left_operand = self._consumer()
        if consumer.name == "COMPARE_OP":
            return Use.COMPARE
        if is_left_operand and consumer.name == "BINARY_SUBSCR":
            return Use.INDEX
        return Use.ADD_TO if is_left_operand and consumer.name == "IN_PLACE_OP" else Use.READ

    def _consumer(self) -> tuple[_Instruction, bool]:
        """The instruction that takes the value on top of the stack, and whether its result takes that value's place."""
        depth = 0
        for instruction in map(self._at, range(_MAX_OPERAND_LENGTH)):
            if instruction.effect is None:
                break
            if (depth := depth + instruction.effect) <= 0:
                return instruction, depth == 0
        return _Instruction(""), False

    def _at(self, offset: int) -> _Instruction:
        position = self._position + offset
        return self._code[position] if 0 <= position < len(self._code) else _Instruction("")

    def _scope_of(self, instruction: str, name: str) -> Scope:
        return Scope.GLOBAL if instruction.endswith("GLOBAL") else self._scopes.get(name, Scope.UNKNOWN)

    def _is_sole_key(self, offset: int) -> bool:
        """Whether a call's next argument is a constant, with at most a simple default after it."""
        key, following = self._at(offset), self._at(offset + 1)
        if following.name in (*_NAME_LOADS, "LOAD_CONST"):
            following = self._at(offset + 2)
        return _is_key(key) and following.name == "CALL" and not following.is_jump_target

    def _ends_argument(self) -> bool:
        """Whether the value on top of the stack is a whole argument, and not a part of one as `x` is of `x[i]`."""
        return self._use() is Use.READ and self._at(0).name in (*_NAME_LOADS, "LOAD_CONST", "CALL")

    def _ends_augmented_assignment(self) -> bool:
        """Such a store belongs to the `Use.ADD_TO` before it."""
        before = self._at(-2 if self._at(-1).name == "SWAP" else -1)
        return self._at(0).name.startswith("STORE") and before.name == "IN_PLACE_OP"


def _is_reflective(instruction: _Instruction) -> bool:
    return instruction.name in ("LOAD_GLOBAL", "LOAD_ATTR") and instruction.argument in _REFLECTIVE


def _is_key(instruction: _Instruction) -> bool:
    key: Hashable = instruction.argument
    parts = key if isinstance(key, tuple) else (key,)
    return instruction.name == "LOAD_CONST" and all(type(part) in (int, str) for part in parts)


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    cells, is_jump_target = {*code.co_cellvars, *code.co_freevars}, False
    for raw in dis.get_instructions(code):
        is_jump_target |= raw.is_jump_target
        if raw.opname in _IGNORED:
            continue
        name = _ALIASES.get(raw.opname, raw.opname)
        if name == "BINARY_OP":
            name = "BINARY_SUBSCR" if raw.argrepr == "[]" else "IN_PLACE_OP" if raw.argrepr.endswith("=") else name
        parts = [(name, raw.argval, None if raw.opcode in _JUMPS else dis.stack_effect(raw.opcode, raw.arg))]
        if name.count("_FAST") == 2:  # Two instructions in one, as in STORE_FAST_LOAD_FAST.
            verbs = name.split("_")[::2]
            parts = [
                (f"{verb}_FAST", it, 1 if verb == "LOAD" else -1) for verb, it in zip(verbs, raw.argval, strict=True)
            ]
        for name, argument, effect in parts:
            is_cell = name == "LOAD_FAST" and argument in cells  # For an inner function, which is read by itself.
            yield _Instruction("LOAD_CLOSURE" if is_cell else name, argument, effect, is_jump_target)
            is_jump_target = False
