"""A rollout's turns as whole sequences of ids, one for each sample, for a server to score."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rollout_schemas.records import Int32Array, TurnRecord
from rollout_schemas.samples import unbroken_runs
from rollout_worker.shared_prompts import WholePrompts


class TokenSequence(NamedTuple):
    """The ids of one sample, and for each of its turns the place of the sampled ones."""

    ids: Int32Array
    places: list[tuple[TurnRecord, slice]]

    @property
    def sampled_tokens(self) -> int:
        return sum(place.stop - place.start for _, place in self.places)


def sequences_of(turns: Sequence[TurnRecord]) -> Iterator[TokenSequence]:
    prompts = WholePrompts()
    for run in unbroken_runs(turns):
        pieces, places, size = [], [], 0
        prompt_ids = turns[run.start].prompt_ids
        assert prompt_ids is not None
        context = prompts.of(prompt_ids)
        for turn in turns[run.start : run.stop]:
            pieces += [context, turn.generation_ids]
            first, size = size + len(context), size + len(context) + len(turn.generation_ids)
            places.append((turn, slice(first, size)))
            context = turn.tool_response_ids
        yield TokenSequence(np.concatenate(pieces), places)
