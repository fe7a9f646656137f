"""Groups the nodes of a loop's body that apply the same operation to different carries."""

from collections import defaultdict
from collections.abc import Hashable

from jaxshape.analysis.cuts import row_of
from jaxshape.ir.graph import Node, constant_p, result_p
from jaxshape.ir.properties import ELEMENTWISE
from jaxshape.rules.loops.loop import Loop

Group = tuple[Node, ...]  # nodes that can be computed as the rows of one array


def formulas(loop: Loop) -> dict[Node, int]:
    """Returns a number for each node. It is equal for nodes that one formula computes, from whichever inputs."""
    numbers: dict[Hashable, int] = {}
    formula: dict[Node, int] = {}
    for node in (*loop.consts, *loop.init, *loop.xs, *loop.nodes):
        if node.primitive in ELEMENTWISE:
            key: Hashable = (node.signature, *(formula[x] for x in node.inputs))
        else:
            key = node if node.has_results else (node.shape, node.dtype)
        formula[node] = numbers.setdefault(key, len(numbers))
    return formula


def is_shared(group: Group) -> bool:
    return len(set(group)) == 1


def is_operation(group: Group) -> bool:
    """Whether the members are different nodes that do one elementwise operation, on operands of the same types."""
    kind = lambda node: (node.signature, *((x.shape, x.dtype) for x in node.inputs))
    return group[0].primitive in ELEMENTWISE and not is_shared(group) and len(set(map(kind, group))) == 1


def operands(group: Group) -> list[Group]:
    return list(zip(*(node.inputs for node in group), strict=True)) if is_operation(group) else []


def as_rows(nodes: Group) -> tuple[Node, list[int]] | None:
    """Returns the array of which all these nodes are rows, and which rows. None if there is no such array."""
    found = [row for row in map(row_of, nodes) if row]
    arrays = {array for array, _ in found}
    if len(found) < len(nodes) or len(arrays) > 1 or found[0][0].shape[1:] != nodes[0].shape:
        return None
    return arrays.pop(), [row for _, row in found]


class Grouping:
    """The groups that are reached from one group of carries, through operands and users. Other carries may join."""

    def __init__(self, loop: Loop, first: Group, formula: dict[Node, int]) -> None:
        self.loop, self._formula = loop, formula
        self.groups: dict[Group, None] = {}  # operands first
        self.carries: list[Group] = []
        self._taken: set[Node] = set()
        self._room = 3 * len(formula) // len(first)  # bounds the search, which could be quadratic
        self._roots, self._packed = [first], set[Node]()
        self._offered: list[Group] = []  # users, which join only if no carry needs them in another order
        while self._roots or self._offered:
            if self._roots:
                self._follow(self._roots.pop())
            elif self._packed.isdisjoint(users := self._offered.pop()):
                self._follow(users)
        self.operations = [group for group in self.groups if is_operation(group)]

    def _follow(self, root: Group) -> None:
        pending = [root]
        while pending and len(self.groups) <= self._room:
            if waiting := [group for group in operands(pending[-1]) if group not in self.groups]:
                pending += waiting
            elif (group := pending.pop()) not in self.groups:
                self.groups[group] = None
                if len({node for node in group if node in self.loop.init} - self._taken) == len(group):
                    self.carries.append(group)
                    self._taken.update(group)
                    self._roots.append(tuple(self.loop.next[carry] for carry in group))
                if is_operation(group) or group in self.carries:
                    self._packed.update(group)
                    self._offered += self._users(group)

    def _users(self, group: Group) -> list[Group]:
        by_formula: list[dict[int, list[Node]]] = [defaultdict(list) for _ in group]
        for users, node in zip(by_formula, group, strict=True):
            for user in dict.fromkeys(self.loop.users[node]):
                users[self._formula[user]].append(user)
        alone = [formula for formula in by_formula[0] if all(len(users.get(formula, ())) == 1 for users in by_formula)]
        return list(filter(is_operation, (tuple(users[formula][0] for users in by_formula) for formula in alone)))

    def role(self, group: Group) -> dict[Node, object] | None:
        """Returns the loop's `consts` or `xs` if it has all members, which can then be stacked before the loop."""
        return next((role for role in (self.loop.consts, self.loop.xs) if role.keys() >= set(group)), None)

    def carried_in(self, group: Group) -> Group | None:
        """Returns the group of carries that holds all these members, perhaps in another order."""
        return next((carries for carries in self.carries if set(group) <= set(carries)), None)

    @property
    def is_regular(self) -> bool:
        """Whether few operands have to be stacked at each step, and no member depends on another in the same step."""
        is_ready = lambda x: is_shared(x) or is_operation(x) or self.role(x) or self.carried_in(x) or as_rows(x)
        loose = [x for x in self.groups if not is_ready(x) and any(node.primitive is not constant_p for node in x)]
        late = self.loop.descendants(node for group in self.operations for node in group)
        gathered = [node for group in self.groups if not is_shared(group) and not is_operation(group) for node in group]
        return len(self.groups) <= self._room and 8 * len(loose) <= len(self.operations) and late.isdisjoint(gathered)

    def order(self) -> list[int]:
        """Returns the order in which an earlier loop stacked the members, so that they need not be stacked again."""
        members = range(len(self.carries[0]))
        for group in self.groups:
            if self.role(group) is self.loop.xs and not is_shared(group):
                values = [self.loop.xs[x].node for x in group]
                if all(x.primitive is result_p and x.producer is values[0].producer for x in values):
                    return sorted(members, key=lambda member: values[member].index)
        return list(members)
