"""The tree of an agent's turns, and the search for a call's parent in it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rollout_schemas.records import Int32Array, Message
from rollout_worker.backends.vllm_images import ExpandedPrompt
from rollout_worker.chat.template import ToolSchema
from rollout_worker.rollout.session.calls import AgentCall, Refusal
from rollout_worker.rollout.session.journal import Sampled
from rollout_worker.rollout.session.messages import as_stored, is_same
from rollout_worker.rollout.session.prompt import Prompt
from rollout_worker.shared_prompts import joined, shared_count


class Node:
    """A finished turn in the tree. In a request that goes on from it, it spans `messages[start:end]`."""

    __slots__ = (
        "_last_seen",
        "_last_whole",
        "children",
        "end",
        "is_delivered",
        "is_followed",
        "parent",
        "prompt",
        "root",
        "start",
        "turn",
    )

    def __init__(self, turn: Sampled, parent: "Node | None", prompt: Prompt | None) -> None:
        self.turn, self.parent = turn, parent
        self.prompt = prompt  # up to its last sampled id, until a child takes it
        self.root: Sampled = parent.root if parent else turn
        self.start: int = parent.end if parent else 0
        self.end: int = self.start + len(turn.inputs) + 1
        self.children: list[Node] = []
        self.is_delivered = self.is_followed = False
        self._last_seen: list[Message] | None = None
        # The prompt that was last made whole, by its turn's id. All that share a root share this.
        self._last_whole: dict[str, Int32Array] = parent._last_whole if parent else {}

    @property
    def reply(self) -> Message:
        return self.turn.record.messages[0]

    def is_in(self, messages: list[Message]) -> bool:
        """A client writes a turn the same way each time, so that only the first time costs much."""
        if len(messages) < self.end:
            return False
        sent = messages[self.start : self.end]
        if sent == self._last_seen:
            return True
        if not (is_same(sent[-1], self.reply) and all(map(is_same, sent, self.turn.inputs))):
            return False
        self._last_seen = sent
        return True

    def history(self) -> list[Message]:
        """All messages up to its reply, as the model read and wrote them."""
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return [message for node in reversed(path) for message in (*node.turn.inputs, node.reply)]

    def prompt_ids(self, as_sent: bool = False) -> Int32Array:
        """The ids that the model saw before this turn. `as_sent`, each image is one placeholder."""

        def own(node: Node) -> Int32Array:
            if as_sent:
                return node.turn.ids if node.turn.sent_ids is None else node.turn.sent_ids
            return self._last_whole.get(node.turn.id, node.turn.ids)

        node, pieces = self, [own(self)]
        while node.parent and (not node.turn.why_afresh or shared_count(pieces[-1])):
            node = node.parent
            pieces += [node.turn.record.generation_ids, own(node)]
        ids = joined(reversed(pieces))
        if shared_count(self.turn.ids) and not as_sent:  # or each turn would walk back through all the others
            self._last_whole.clear()
            self._last_whole[self.turn.id] = ids
        return ids

    def take_prompt(self) -> Prompt:
        """The ids up to its last sampled one, for one child to add to."""
        prompt, self.prompt = self.prompt, None
        if prompt is None:
            record = self.turn.record
            prompt = Prompt(np.concatenate([self.prompt_ids(as_sent=True), record.generation_ids]))
            if record.images:
                seen = np.concatenate([self.prompt_ids(), record.generation_ids])
                prompt.expanded, prompt.size = ExpandedPrompt(seen, record.images), len(seen)
            prompt.has_reasoning = self.turn.has_reasoning
        return prompt


class Place(NamedTuple):
    """Where a call belongs in the tree."""

    parent: Node | None
    inputs: list[Message]  # those after the parent's reply, in stored form
    tools: list[ToolSchema]
    sent: list[Message] | None  # the whole conversation, unless the call only named its parent
    has_instructions: bool = False
    quoted: Node | None = None  # the turn that would be its parent, had it kept the tools or instructions


class Tree:
    """One session's finished turns."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._roots: list[Node] = []

    def add(self, turn: Sampled, prompt: Prompt | None = None) -> Node:
        parent = self.nodes[turn.parent_id] if turn.parent_id else None
        node = self.nodes[turn.id] = Node(turn, parent, prompt)
        (parent.children if parent else self._roots).append(node)
        return node

    def place(self, call: AgentCall, keeps_reasoning: bool) -> Place:
        """Raises `Refusal` if the call names a turn that is not here."""
        system = [] if call.instructions is None else [{"role": "system", "content": call.instructions}]
        if call.previous_id is not None:
            return self._after_named(call, system)
        sent, tools = system + call.messages, call.tools or []
        if parent := _deepest((root for root in self._roots if root.turn.tools == tools), sent):
            return Place(parent, as_stored(sent[parent.end :], parent.reply), tools, sent)
        quoted = _deepest((root for root in self._roots if root.turn.tools != tools), sent)
        restored = quoted.history() + sent[quoted.end :] if quoted and keeps_reasoning else sent
        return Place(None, as_stored(restored), tools, sent, bool(system), quoted)

    def _after_named(self, call: AgentCall, system: list[Message]) -> Place:
        if not (named := self.nodes.get(call.previous_id or "")):
            raise Refusal(
                "unknown_parent", "the previous reply that the call names is not one of this rollout"
            )
        root = named.root
        tools = root.tools if call.tools is None else call.tools
        inputs = as_stored(call.messages, named.reply)
        if tools == root.tools and system in ([], root.inputs[:1]):
            return Place(named, inputs, tools, None)
        history = named.history()
        if system:
            history[: int(root.has_instructions)] = system
        return Place(None, history + inputs, tools, None, root.has_instructions or bool(system), named)


def _deepest(roots: Iterable[Node], messages: list[Message]) -> Node | None:
    """Of turns that read the same, a delivered one is taken first, and then one that nothing follows yet."""
    ends: list[Node] = []
    found = [root for root in roots if root.is_in(messages)]
    while found:
        node = found.pop()
        count = len(found)
        for child in node.children:
            if child.is_in(messages):
                found.append(child)
        if len(found) == count:
            ends.append(node)
    return max(
        ends, key=lambda it: (it.end, it.is_delivered, not it.is_followed, it.turn.number), default=None
    )
