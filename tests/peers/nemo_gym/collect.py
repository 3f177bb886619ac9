"""Run by Gym's Python: sends the rows on stdin through Gym's collector, as NeMo RL does.

Prints each result beside what Gym's own models make of it.
"""

import asyncio
import json
import sys
from pathlib import Path

from nemo_gym.rollout_collection import RolloutCollectionHelper
from nemo_gym.server_utils import get_global_aiohttp_client
from responses_api_agents.simple_agent.app import SimpleAgentVerifyResponse


async def collect(rows):
    results = []
    for future in RolloutCollectionHelper().run_examples(rows):
        _, result = await future
        model = SimpleAgentVerifyResponse.model_validate(result)
        kinds = [type(item).__name__ for item in model.response.output]
        results.append({"validated": model.model_dump(mode="json"), "kinds": kinds})
    await get_global_aiohttp_client().close()
    return results


Path("results.json").write_text(json.dumps(asyncio.run(collect(json.load(sys.stdin)))))
