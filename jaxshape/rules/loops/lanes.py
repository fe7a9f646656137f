"""Finds the nodes of a loop's body that do the same thing side by side."""

from collections import defaultdict
from collections.abc import Hashable

from jaxshape.analysis.cuts import row_of
from jaxshape.ir.graph import Node, constant_p, result_p
from jaxshape.ir.properties import ELEMENTWISE
from jaxshape.rules.loops.loop import Loop

Pack = tuple[Node, ...]  # one node for each lane


def forms(loop: Loop) -> dict[Node, int]:
    """Equal numbers for the nodes that one formula gives, whichever inputs it reads."""
    numbers: dict[Hashable, int] = {}
    form: dict[Node, int] = {}
    for node in (*loop.consts, *loop.init, *loop.xs, *loop.nodes):
        if node.primitive in ELEMENTWISE:
            key: Hashable = (node.signature, *(form[x] for x in node.inputs))
        else:
            key = node if node.has_results else (node.shape, node.dtype)
        form[node] = numbers.setdefault(key, len(numbers))
    return form


def is_shared(pack: Pack) -> bool:
    return len(set(pack)) == 1


def is_operation(pack: Pack) -> bool:
    """Whether different lanes do one elementwise operation, each on operands of the same types."""
    kind = lambda node: (node.signature, *((x.shape, x.dtype) for x in node.inputs))
    return pack[0].primitive in ELEMENTWISE and not is_shared(pack) and len(set(map(kind, pack))) == 1


def operands(pack: Pack) -> list[Pack]:
    return list(zip(*(node.inputs for node in pack), strict=True)) if is_operation(pack) else []


def as_rows(nodes: Pack) -> tuple[Node, list[int]] | None:
    """The array of which all these are rows, and which rows."""
    found = [row for row in map(row_of, nodes) if row]
    arrays = {array for array, _ in found}
    if len(found) < len(nodes) or len(arrays) > 1 or found[0][0].shape[1:] != nodes[0].shape:
        return None
    return arrays.pop(), [row for _, row in found]


class Lanes:
    """Follows the lanes from a group of carries, both ways. Other carries that go in step with them join in."""

    def __init__(self, loop: Loop, seed: Pack, form: dict[Node, int]) -> None:
        self.loop, self._form = loop, form
        self.packs: dict[Pack, None] = {}  # operands first
        self.carries: list[Pack] = []
        self._taken: set[Node] = set()
        self._room = 3 * len(form) // len(seed)  # lanes that wait for each other would fill the square of it
        self._roots, self._packed = [seed], set[Node]()
        self._offered: list[Pack] = []  # users, which join only if no carry needs them in another order
        while self._roots or self._offered:
            if self._roots:
                self._follow(self._roots.pop())
            elif self._packed.isdisjoint(users := self._offered.pop()):
                self._follow(users)
        self.operations = [pack for pack in self.packs if is_operation(pack)]

    def _follow(self, root: Pack) -> None:
        pending = [root]
        while pending and len(self.packs) <= self._room:
            if waiting := [pack for pack in operands(pending[-1]) if pack not in self.packs]:
                pending += waiting
            elif (pack := pending.pop()) not in self.packs:
                self.packs[pack] = None
                if len({node for node in pack if node in self.loop.init} - self._taken) == len(pack):
                    self.carries.append(pack)
                    self._taken.update(pack)
                    self._roots.append(tuple(self.loop.next[carry] for carry in pack))
                if is_operation(pack) or pack in self.carries:
                    self._packed.update(pack)
                    self._offered += self._users(pack)

    def _users(self, pack: Pack) -> list[Pack]:
        by_form: list[dict[int, list[Node]]] = [defaultdict(list) for _ in pack]
        for users, node in zip(by_form, pack, strict=True):
            for user in dict.fromkeys(self.loop.users[node]):
                users[self._form[user]].append(user)
        alone = [form for form in by_form[0] if all(len(users.get(form, ())) == 1 for users in by_form)]
        return list(filter(is_operation, (tuple(users[form][0] for users in by_form) for form in alone)))

    def role(self, pack: Pack) -> dict[Node, object] | None:
        """The inputs among which all the lanes are, if they can be stacked before the loop."""
        return next((role for role in (self.loop.consts, self.loop.xs) if role.keys() >= set(pack)), None)

    def carried_in(self, pack: Pack) -> Pack | None:
        """The packed carries among which all the lanes are, perhaps in another order."""
        return next((carries for carries in self.carries if set(pack) <= set(carries)), None)

    @property
    def is_regular(self) -> bool:
        """Whether few operands have to be gathered lane by lane at each step, and none waits for another lane."""
        is_ready = lambda x: is_shared(x) or is_operation(x) or self.role(x) or self.carried_in(x) or as_rows(x)
        loose = [x for x in self.packs if not is_ready(x) and any(node.primitive is not constant_p for node in x)]
        late = self.loop.descendants(node for pack in self.operations for node in pack)
        gathered = [node for pack in self.packs if not is_shared(pack) and not is_operation(pack) for node in pack]
        return len(self.packs) <= self._room and 8 * len(loose) <= len(self.operations) and late.isdisjoint(gathered)

    def order(self) -> list[int]:
        """The order in which an earlier loop stacked the lanes, so that they need not be stacked again."""
        lanes = range(len(self.carries[0]))
        for pack in self.packs:
            if self.role(pack) is self.loop.xs and not is_shared(pack):
                values = [self.loop.xs[x].node for x in pack]
                if all(x.primitive is result_p and x.producer is values[0].producer for x in values):
                    return sorted(lanes, key=lambda lane: values[lane].index)
        return list(lanes)
