import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollout_worker.rollout.session.prompt import Prompt, Written

IDS = st.lists(st.sampled_from([0, 7, 151_000]), max_size=6)


@given(st.lists(st.tuples(st.integers(0, 12), IDS), max_size=6), IDS)
def test_a_changed_prompt_is_sent_as_if_written_afresh(changes, sampled):
    written = Written()
    for kept, new in changes:
        ids = written.ids.tolist()[:kept] + new
        written = written.changed_to(np.array(ids, np.int32))
        prompt = Prompt(written.ids, json=written.json)
        prompt.add(np.array(sampled, np.int32))
        assert (json.loads(written.json), json.loads(prompt.as_json())) == (ids, ids + sampled)
