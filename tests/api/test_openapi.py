import json
from pathlib import Path

from jsonschema import Draft202012Validator

from rollout_worker.api.schema_files import schema_files
from tests.support.fake_server import http_error, tool_call
from tests.support.harness import ADD, target, until

SCHEMAS = Path(__file__).parents[2] / "schemas"


def test_the_files_in_schemas_have_not_drifted():
    on_disk = {path.name: path.read_text() for path in SCHEMAS.glob("*.json")}
    assert on_disk == schema_files(), "run `make schemas`"


def test_every_field_parameter_and_operation_has_a_description_and_every_reply_a_type():
    document = json.loads(schema_files()["openapi.json"])
    described = {}
    for name, schema in document["components"]["schemas"].items():
        described[name] = schema
        described |= {f"{name}.{key}": field for key, field in schema["properties"].items()}
    for operation in (item for methods in document["paths"].values() for item in methods.values()):
        name = operation["operationId"]
        described[name] = operation
        described |= {f"{name}?{item['name']}": item for item in operation.get("parameters", [])}
        for reply in operation["responses"].values():
            for form in reply["content"].values():
                is_text = name in ("metrics", "read_image") and form["schema"].get("type") == "string"
                assert "$ref" in json.dumps(form) or is_text

    assert [name for name, item in described.items() if not item.get("description")] == []


def test_a_new_request_field_has_its_default_in_words_so_that_generated_clients_may_leave_it_out():
    schemas = json.loads(schema_files()["openapi.json"])["components"]["schemas"]
    group, claim = schemas["GroupRequest"]["properties"], schemas["ClaimRequest"]["properties"]

    assert {name for name, field in {**group, **claim}.items() if "default" in field} == {"data", "n"}
    assert group["purpose"]["description"].endswith('Default: `"train"`.')
    assert claim["max_sessions"]["description"].endswith("Default: `1`.")


async def test_stats_with_every_section_on_has_the_declared_keys_and_no_other(start_worker, server, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "hi", "n": 2}\n' * 2)
    code = "async def reverse(completions, **_): return [float(-i) for i in range(len(completions))]"
    worker = await start_worker(
        code=code,
        rewards={
            "a": target("position"),
            "b": target("reverse"),
            "c": target("position", normalize="zscore"),
        },
        ensembles={"both": {"members": ["a", "b"]}},
        scoring={"drop_zero_variance": True},
        tasks={"greetings": {"path": "tasks.jsonl"}},
        curriculum={"strategy": "competence_based"},
        health={},
        audit={},
        run_log={},
        traffic={},
    )
    document = (await worker.http.get("/openapi.json")).json()
    schemas = document["components"]["schemas"]
    closed = {name: schema | {"additionalProperties": False} for name, schema in schemas.items()}
    validator = Draft202012Validator(closed["Stats"] | {"components": {"schemas": closed}})

    async def valid_stats(handle=worker):
        validator.validate(stats := await handle.client.stats())
        return stats

    async def has_logged():
        return (await valid_stats())["run_log"]["last_line"]

    await valid_stats()
    await worker.client.ack(await worker.client.lease(), step=1)
    await until(has_logged)
    stats = await valid_stats()
    pushing = await start_worker(server={"data_dir": "pushing"}, push={"url": f"{server.url}/trainer"})

    assert stats["ensembles"]["both"]["suspects"] and stats["health"]["checks"]
    assert schemas["Stats"]["properties"].keys() - stats.keys() - (await valid_stats(pushing)).keys() <= {
        "actors"
    }


async def test_each_routes_replies_are_valid_against_the_document(tmp_path, start_worker, server):
    def script(ask):
        if "fail" in ask.text:
            return http_error(400)
        return tool_call("add", a=1, b=2) + "<tool_call>{</tool_call>" if ask.turn == 0 else "3"

    server.script = script
    (tmp_path / "held.jsonl").write_text('{"prompt": "hi", "n": 1}')
    evals = {"held": {"path": "held.jsonl"}}
    worker = await start_worker(
        tools=ADD, agents={"fleet": {"external": True}}, server={"allow_backend_updates": True}, evals=evals
    )
    document = (await worker.http.get("/openapi.json")).json()
    unchecked = {(method, path) for path, operations in document["paths"].items() for method in operations}

    async def check(method, route, body=None, query="", status=200, **names):
        response = await worker.http.request(method, route.format(**names) + query, json=body)
        replies = document["paths"][route][method]["responses"]
        media_type = response.headers["content-type"].partition(";")[0]
        schema = replies[str(status) if status < 400 else "default"]["content"][media_type]["schema"]
        value = response.json() if media_type == "application/json" else response.text
        assert response.status_code == status
        Draft202012Validator(schema | {"components": document["components"]}).validate(value)
        unchecked.discard((method, route))
        return value

    await check("post", "/v1/groups", {"prompt": "hi", "group_id": "g"}, status=202)
    await check("post", "/v1/groups", [{"prompt": "hi"}, {"prompt": "fail"}], "?wait=true")
    await check("post", "/v1/groups", {"n": 0}, status=422)
    await check("get", "/v1/images/{sha256}", status=404, sha256="0" * 64)
    for actions in (["renew", "release"], ["ack"]):
        lease = await check("post", "/v1/leases", {"wait_s": 60})
        for action in actions:
            await check("post", f"/v1/leases/{{lease_id}}/{action}", lease_id=lease["lease_id"])
    await check("post", "/v1/leases")
    await check("delete", "/v1/groups/{group_id}", group_id="g")
    await check("post", "/v1/score", {"prompt": "hi", "completions": ["a", "b"]})
    await check("post", "/run", {"responses_create_params": {"input": "hi"}})
    await check("post", "/run", {"responses_create_params": {"input": "fail"}})
    await check("post", "/aggregate_metrics", {"verify_responses": [{"reward": 1}, {"mask_sample": True}]})
    await worker.submit(agent="fleet", n=1)
    (session,) = (await check("post", "/v1/sessions/claim", {"agent": "fleet", "wait_s": 60}))["sessions"]
    for action in ("renew", "finish"):
        await check("post", f"/v1/sessions/{{session_id}}/{action}", session_id=session["session_id"])
    await check("put", "/v1/policy", {"version": 1})
    await check("post", "/v1/checkpoints", {"name": "c"})
    await check("post", "/v1/checkpoints/{name}/restore", name="c")
    await check("post", "/v1/evals/{name}", status=202, name="held")
    await check("post", "/v1/reload")
    await check("put", "/v1/backends", {"backends": [{"url": server.url}]})
    await check("post", "/v1/pause")
    await check("post", "/v1/resume")
    for method, route in sorted(unchecked):
        assert method == "get"
        await check(method, route, group_id="g")
