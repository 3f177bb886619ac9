"""Small PNG files, and a scripted vLLM that expands their placeholders as the real one does."""

import base64
import hashlib
import inspect
import random
import struct
import zlib

from aiohttp import web

from tests.support import tokenizer
from tests.support.fake_server import Ask, FakeServer, Say, http_error

# The test tokenizer has no token for images, so one of its others stands in.
PLACEHOLDER = "<|endoftext|>"
PLACEHOLDER_ID = tokenizer.SPECIAL.index(PLACEHOLDER)
_TEXT_OF = (
    "{%- macro text(c) %}{% if c is string %}{{ c }}{% else %}{% for p in c %}"
    "{{ p.text if p.type == 'text' else '" + PLACEHOLDER + "' }}{% endfor %}{% endif %}{% endmacro -%}\n"
)
TEMPLATE = _TEXT_OF + tokenizer.TEMPLATE.read_text().replace("+ m.content +", "+ text(m.content) +").replace(
    "(m.content or '')", "text(m.content)"
)
VISION = {"template": TEMPLATE, "model": {"images": True}}


def png(colour, width=4, height=4):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress((b"\0" + bytes(colour) * width) * height))
    return b"\x89PNG\r\n\x1a\n" + header + rows + chunk(b"IEND", b"")


RED, BLUE = png((220, 30, 30), 4), png((30, 30, 220), 7)


def photo(size_bytes, seed=0):
    """A PNG file with this much noise before its last chunk, which only a scripted server takes."""
    return RED[:-12] + random.Random(seed).randbytes(size_bytes) + RED[-12:]


def sha(content):
    return hashlib.sha256(content).hexdigest()


def url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def parts(*items):
    return [
        {"type": "text", "text": item}
        if isinstance(item, str)
        else {"type": "image_url", "image_url": {"url": url(item)}}
        for item in items
    ]


def asking(*items):
    return [{"role": "user", "content": parts(*items)}]


def expansion(content):
    """As many tokens as the image is wide, between two that tell which image it is."""
    edge = 100 + zlib.crc32(content) % 500
    return [edge, *[PLACEHOLDER_ID] * int.from_bytes(content[16:20]), edge]


def assert_shows(sample, *contents):
    assert [image.sha256 for image in sample.images] == list(map(sha, contents))
    spans = [sample.input_ids[image.offset : image.offset + image.length].tolist() for image in sample.images]
    assert spans == list(map(expansion, contents))


class VisionServer(FakeServer):
    """`distort` may change a reply before it is sent."""

    distort = staticmethod(lambda reply: None)

    def routes(self):
        return [*super().routes(), web.post("/inference/v1/generate", self._generate)]

    async def _generate(self, request):
        body = await request.json()
        files = [base64.b64decode(part["url"].partition(",")[2]) for part in body["content_parts"]]
        if not all(b"IDAT" in content for content in files):
            return http_error(400, "Failed to load image")
        assert body["token_ids"].count(PLACEHOLDER_ID) == len(files)
        seen, places = [], []
        for token in body["token_ids"]:
            if token == PLACEHOLDER_ID:
                ids = expansion(files[len(places)])
                places.append({"offset": len(seen), "length": len(ids)})
            seen += ids if token == PLACEHOLDER_ID else [token]
        ask = Ask(len(self.asks), body | {"prompt": seen}, request)
        self.asks.append(ask)
        say = self.script(ask) if callable(self.script) else self.script
        say = await say if inspect.isawaitable(say) else say
        say = say if isinstance(say, Say) else Say(say)
        ids, logprobs, finish = self.sample(seen, say, body["sampling_params"]["max_tokens"])
        content = [{"logprob": logprob} for logprob in logprobs]
        reply = {
            "choices": [{"token_ids": ids, "logprobs": {"content": content}, "finish_reason": finish}],
            "prompt_token_ids": list(seen),
            "mm_placeholders": {"image": places},
        }
        self.distort(reply)
        return web.json_response(reply)
