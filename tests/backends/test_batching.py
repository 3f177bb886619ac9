import asyncio

from rollout_worker.backends.batching import ReplyBatches


def is_held(joining):
    try:
        joining.send(None)
    except StopIteration:
        return False
    joining.close()
    return True


async def test_a_reply_is_held_only_among_very_many_calls():
    batches = ReplyBatches()
    batches.open_calls = 256
    assert not is_held(batches.join(15))
    batches.open_calls = 8192
    assert is_held(batches.join(15))


async def test_the_reply_of_a_quick_call_takes_those_that_wait_with_it_and_a_cancelled_one_harms_none():
    batches = ReplyBatches()
    batches.open_calls = 8192
    for _ in range(2):
        slow, cancelled, quick = (asyncio.create_task(batches.join(call_s)) for call_s in (600, 600, 0))
        await asyncio.sleep(0)
        cancelled.cancel()
        await quick
        assert slow.result() is None
