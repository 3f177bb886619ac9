"""Rewards whose values a request gives: reward `a` returns `data.a`. "fail" is a failure, and "nan" NaN."""

from tests.support.harness import target

CODE = """
async def given(key, **data):
    special = {"fail": RuntimeError("planted"), "nan": float("nan")}
    return [special.get(value, value) for value in data[key][0]]
"""


def given_rewards(names, **settings):
    return {
        "code": CODE,
        "rewards": {name: target("given", options={"key": name}, **settings) for name in names},
    }


async def scored(worker, **values):
    return await worker.roll_out(n=len(next(iter(values.values()))), data=values)
