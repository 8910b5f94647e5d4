"""Which places keep changing in each of a tenant's agents. An agent is known by the rest of its head."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from warmline.server.planner.floating import lift
from warmline.server.planner.parts import EMPTIED
from warmline.server.planner.places import MAX_PLACES, Place
from warmline.server.planner.view import Head

MAX_AGENTS = 32  # for each tenant

_TOOL = 200  # characters of text that a tool counts for


@dataclass(eq=False)
class _Agent:
    """Heads that are mostly the same, but for these places."""

    weights: Mapping[int, int]  # by the hash of each line and tool
    places: tuple[Place, ...]  # the newest first
    noted: frozenset[Place]  # those of them that have never cost a miss


class Agents:
    """What has been learned. It is places and hashes, and never text."""

    def __init__(self) -> None:
        self._agents: defaultdict[str, list[_Agent]] = defaultdict(list)

    def places(self, tenant: str, head: Head, with_noted: bool) -> frozenset[Place]:
        if (agent := self._find(tenant, head, ())) is None:
            return frozenset()
        return frozenset(agent.places).difference(() if with_noted else agent.noted)

    def learn(self, tenant: str, head: Head, places: frozenset[Place], were_noted: bool) -> None:
        known = self._find(tenant, head, places) or _Agent({}, (), frozenset())
        noted = known.noted | places.difference(known.places) if were_noted else known.noted - places
        all_places = tuple(dict.fromkeys([*places, *known.places]))[:MAX_PLACES]
        agent = _Agent(_weights(head, all_places), all_places, noted.intersection(all_places))
        others = (one for one in self._agents[tenant] if one is not known)
        self._agents[tenant] = [agent, *others][:MAX_AGENTS]

    def _find(self, tenant: str, head: Head, new: Collection[Place]) -> _Agent | None:
        whole = _weights(head, ()) if self._agents.get(tenant) else {}
        for agent in self._agents.get(tenant, ()):
            shared = sum(weight for key, weight in agent.weights.items() if key in whole)
            is_in_it = 2 * shared >= sum(agent.weights.values())
            if is_in_it and 2 * shared >= sum(_weights(head, [*agent.places, *new]).values()):
                return agent
        return None


def are_alike(first: Head, second: Head) -> bool:
    """Whether two heads may be one agent's."""
    one, other = _weights(first, ()), _weights(second, ())
    shared = sum(weight for key, weight in one.items() if key in other)
    return 2 * shared >= min(sum(one.values()), sum(other.values()))


def _weights(head: Head, places: Collection[Place]) -> dict[int, int]:
    messages = lift(head.system, (), places, ()).system
    lines = (line.strip() for message in messages for line in message.text.splitlines())
    return {hash(line): len(line) for line in lines if line != EMPTIED} | {
        hash((tool.name,)): _TOOL for tool in head.tools
    }
