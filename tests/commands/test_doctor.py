import pytest
from aiohttp import web

from rollout_worker.commands.doctor import examine
from rollout_worker.config import load_config
from tests.backends.responses_servers import GymResponses, HostedResponses, VllmResponses
from tests.backends.scripts import PausableServer, failing
from tests.backends.sglang_server import SglangServer
from tests.support import tokenizer
from tests.support.fake_server import Say, hang
from tests.support.harness import ADD, command, target, write_config
from tests.support.tiny_model import cached_tool_caller

WITHOUT_TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


class TokenizingServer(PausableServer):
    first_ids = ()

    def routes(self):
        return [*super().routes(), web.post("/tokenize", self._tokenize)]

    async def _tokenize(self, request):
        ids = tokenizer.encode((await request.json())["prompt"])
        return web.json_response({"tokens": [*self.first_ids, *ids]})


@pytest.fixture
async def server(start_server):
    return await start_server(kind=TokenizingServer)


@pytest.fixture
def doctor(tmp_path, server, capsys):
    """Returns the lines that were printed, by verdict."""

    async def run(servers=None, **options):
        path = write_config(tmp_path, servers or [server], **options)
        passed = await examine(load_config(path, environ={}))
        lines = capsys.readouterr().out.splitlines()
        found = {
            key: "\n".join(line for line in lines if line.startswith(key)) for key in ("ok", "warn", "FAIL")
        }
        assert passed == (not found["FAIL"]) == (lines[-1] == "Nothing failed")
        return found

    return run


async def test_a_sound_set_up_passes_every_check_and_writes_nothing(doctor, tmp_path):
    found = await doctor(tools=ADD)

    assert (found["warn"], found["FAIL"]) == ("", "")
    for words in (
        "loaded add, position",
        "they extend the sampled ids after <|im_end|>\n",
        "can be written",
        "up, with a context of 4096",
        "its tokenizer matches ours",
        "ids and logprobs arrive",
        "logprobs are raw",
    ):
        assert words in found["ok"]
    assert not (tmp_path / "rollout-data").exists()


async def test_a_server_that_is_down_fails_and_the_others_are_still_checked(doctor, server, start_server):
    down = await start_server()
    await down.stop()
    found = await doctor([down, server])

    assert f"{down.label}: not up" in found["FAIL"]
    assert "start it, or correct its url" in found["FAIL"]
    assert f"{server.label}: ids and logprobs arrive" in found["ok"]


async def test_a_paused_server_is_named_as_paused(doctor, server):
    server.is_paused = True

    assert "it is paused; POST /resume" in (await doctor())["FAIL"]


async def test_a_wrong_model_name_lists_the_right_ones(doctor):
    assert "it serves fake; set model.name" in (await doctor(model={"name": "other"}))["FAIL"]


async def test_another_tokenizer_fails(doctor, server):
    server.first_ids = [0]

    assert "set model.tokenizer to the server's" in (await doctor())["FAIL"]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (Say("hello", choice={"token_ids": None}), "no token ids, so this server cannot give training data"),
        (Say("hello", choice={"logprobs": None}), "no logprobs, so this server cannot give training data"),
        (failing(401), "HTTP 401: planted failure. Set the backend's api_key"),
        (failing(404), "HTTP 404: planted failure. Check the backend's kind"),
        (failing(500), "Look at the server's log"),
        (hang, "no answer in 1 s. Look at the server's log"),
    ],
)
async def test_a_server_that_gives_no_usable_turn_fails_with_advice(doctor, server, script, words):
    server.script = script

    assert (
        words in (await doctor(rollout={"max_retries": 0, "deadline_s": 1 if script is hang else 60}))["FAIL"]
    )


async def test_a_context_too_small_for_any_prompt_says_what_to_raise(doctor):
    assert "Raise model.max_context" in (await doctor(model={"max_context": 4}))["FAIL"]


async def test_an_echoed_key_is_not_printed(doctor, server):
    server.script = Say("hello", choice={"finish_reason": "sk-planted-key"})
    found = await doctor(backends=[{"url": server.url, "api_key": "sk-planted-key"}])

    assert "finish reason is '[redacted]'" in found["FAIL"]


@pytest.mark.parametrize(
    ("logprob_at", "temperature", "verdict", "words"),
    [
        (lambda _: 0.0, 0.7, "ok", "logprobs are processed"),
        (lambda temperature: -temperature, 0.7, "ok", "logprobs are scaled by temperature"),
        (lambda _: -1.0, 1.0, "ok", "logprobs are raw"),
        (lambda _: -1.0, 0.7, "warn", "--logprobs-mode processed_logprobs"),
    ],
)
async def test_the_logprob_mode_is_told(doctor, server, logprob_at, temperature, verdict, words):
    def script(ask):
        is_greedy = ask.body["top_k"] == 1  # SGLang then skips the temperature
        logprobs = {"token_logprobs": [logprob_at(1.0 if is_greedy else ask.body["temperature"])] * 2}
        return Say([10, tokenizer.EOS], choice={"logprobs": logprobs})

    server.script = script

    assert words in (await doctor(sampling={"temperature": temperature}))[verdict]


async def test_a_template_that_ignores_tools_fails_and_the_server_is_still_checked(doctor):
    found = await doctor(tools=ADD, template=WITHOUT_TOOLS)

    assert "ignores tools. Set model.chat_template" in found["FAIL"]
    assert "ids and logprobs arrive" in found["ok"]


async def test_a_template_that_rewrites_history_is_a_warning(doctor):
    counting = "{{ messages | length }}" + tokenizer.TEMPLATE.read_text()

    assert (
        "set model.chat_template to one that only appends"
        in (await doctor(tools=ADD, template=counting))["warn"]
    )


@pytest.mark.parametrize("section", ["tools", "rewards", "environments"])
async def test_code_that_does_not_load_is_named_and_the_server_is_still_checked(doctor, section):
    found = await doctor(**{section: {"mine": target("positon")}})

    assert "positon" in found["FAIL"]
    assert "ids and logprobs arrive" in found["ok"]


async def test_a_missing_tokenizer_fails_and_the_server_is_still_probed(doctor):
    found = await doctor(model={"tokenizer": "./nowhere"})

    assert "nowhere" in found["FAIL"]
    assert "up, with a context" in found["ok"]


async def test_a_data_folder_that_cannot_be_made_fails(doctor):
    assert "change server.data_dir" in (await doctor(server={"data_dir": "worker.toml/data"}))["FAIL"]


async def test_too_few_file_descriptors_fail(doctor):
    assert "lower server.max_inflight" in (await doctor(server={"max_inflight": 2**31 - 1}))["FAIL"]


@pytest.mark.parametrize(
    ("server_kind", "backend", "words"),
    [
        (VllmResponses, {"kind": "responses"}, "its chat template shows the model its tools"),
        (GymResponses, {"kind": "responses"}, "its chat template shows the model its tools"),
        (HostedResponses, {"kind": "responses", "eval_only": True}, "for evaluation only"),
        (SglangServer, {"kind": "sglang"}, "ids and logprobs arrive"),
    ],
)
async def test_each_other_kind_of_server_passes(doctor, start_server, server_kind, backend, words):
    server = await start_server(kind=server_kind)
    found = await doctor(backends=[backend | {"url": server.url}], tools=ADD)

    assert found["FAIL"] == ""
    assert "could not be checked" not in found["warn"]
    assert words in found["ok"]


async def test_a_hosted_api_that_is_set_up_for_training_is_pointed_to_eval_only(doctor, start_server):
    server = await start_server(kind=HostedResponses)

    assert "eval_only = true" in (await doctor(backends=[{"kind": "responses", "url": server.url}]))["FAIL"]


async def test_a_server_whose_own_template_drops_tools_fails(doctor, start_server):
    class DropsTools(VllmResponses):
        def render(self, body):
            return super().render(body | {"tools": []})

    server = await start_server(kind=DropsTools)
    found = await doctor(backends=[{"kind": "responses", "url": server.url}], tools=ADD)

    assert "start it with a --chat-template" in found["FAIL"]


async def test_the_command_exits_with_1_on_a_failure(tmp_path, server):
    await server.stop()
    code, output = await command("doctor", "--config", write_config(tmp_path, [server]))

    assert (code, output.splitlines()[-1]) == (1, "1 failed")


async def test_with_no_backend_the_command_checks_the_local_model(tmp_path):
    path = write_config(tmp_path, model={"name": cached_tool_caller(), "tokenizer": None}, tools=ADD)
    code, output = await command("doctor", "--config", path)

    assert code == 0, output
    for words in ("its tokenizer matches ours", "ids and logprobs arrive", "logprobs are raw"):
        assert words in output
