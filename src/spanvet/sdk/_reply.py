"""Read a model's reply, whole or streamed: OpenAI chat, OpenAI Responses, Anthropic, or plain text."""

from dataclasses import dataclass, field
from typing import Any

from spanvet.sdk._capture import Capture
from spanvet.sdk._messages import (
    Message,
    Part,
    get,
    get_list,
    get_text,
    to_message,
    to_messages,
    to_parts,
    tool_call_part,
)

_USAGE = {
    "input_tokens": (("prompt_tokens",), ("input_tokens",)),
    "output_tokens": (("completion_tokens",), ("output_tokens",)),
    "cache_read.input_tokens": (("prompt_tokens_details", "cached_tokens"), ("input_tokens_details", "cached_tokens")),
    "reasoning.output_tokens": (
        ("completion_tokens_details", "reasoning_tokens"),
        ("output_tokens_details", "reasoning_tokens"),
    ),
    "cache_write.input_tokens": (
        ("prompt_tokens_details", "cache_write_tokens"),
        ("input_tokens_details", "cache_write_tokens"),
    ),
}
# Anthropic counts these apart from `input_tokens`; the conventions count them in.
_USAGE_BESIDE_INPUT = {
    "cache_read.input_tokens": "cache_read_input_tokens",
    "cache_write.input_tokens": "cache_creation_input_tokens",
}
_ANTHROPIC_EVENTS = {
    f"{whole}_{stage}" for whole in ("message", "content_block") for stage in ("start", "delta", "stop")
}


@dataclass
class _Block:
    """A part of a streamed message, still in pieces."""

    kind: str
    call_id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)

    def part(self) -> Part:
        text = "".join(self.pieces)
        if self.kind == "tool_call":
            return tool_call_part(self.call_id, self.name, text or {})
        return {"type": self.kind, "content": text}


class Reply:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._room = capture.limit
        self._about: dict[str, Any] = {}
        self._usage: dict[str, int] = {}
        self._beside_input: dict[str, int] = {}
        self._finish_reasons: dict[int, str] = {}
        self._choices = 1
        self._whole: list[Message] = []
        self._blocks: dict[int, dict[object, _Block]] = {}

    def facts(self) -> dict[str, Any]:
        usage = self._usage | self._beside_input
        if "input_tokens" in usage:
            usage["input_tokens"] += sum(self._beside_input.values())
        facts = self._about | {f"gen_ai.usage.{name}": count for name, count in usage.items()}
        if self._choices > 1:
            facts["gen_ai.request.choice.count"] = self._choices
        if self._finish_reasons:
            facts["gen_ai.response.finish_reasons"] = list(self._finish_reasons.values())
        return facts

    def messages(self) -> list[Message]:
        streamed = [[block.part() for block in blocks.values()] for _, blocks in sorted(self._blocks.items())]
        messages = self._whole or [{"role": "assistant", "parts": parts} for parts in streamed]
        reasons = self._finish_reasons
        return [m | {"finish_reason": reasons[i]} if i in reasons else m for i, m in enumerate(messages)]

    def read(self, reply: Any) -> bool:
        """Take in a whole reply or one piece of a stream. False if it is neither."""
        if isinstance(reply, str):
            self._extend(0, "text", "text", reply)
            return True
        kind = get_text(reply, "type") or ""
        if kind.startswith("response."):
            self._read_responses_event(kind, reply)
        elif kind in _ANTHROPIC_EVENTS:
            self._read_anthropic_event(kind, reply)
        elif get(reply, "choices") is not None and self._read_choices(reply):
            self._read_summary(reply)
        elif items := to_messages(get(reply, "output")):
            self._whole = [{"role": "assistant", "parts": [part for item in items for part in item["parts"]]}]
            self._read_summary(reply)
        elif (message := to_message(reply)) and message["role"] == "assistant":
            if kind == "AIMessageChunk":
                self._extend(0, "text", "text", get_text(reply, "content"))
            else:
                self._whole = [message]
            self._read_summary(reply)
        else:
            return False
        return True

    def _read_summary(self, reply: Any) -> None:
        for name in ("id", "model"):
            if value := get_text(reply, name):
                self._about[f"gen_ai.response.{name}"] = value
        if reason := get_text(reply, "stop_reason"):
            self._finish_reasons[0] = reason
        self.read_usage(reply)

    def read_usage(self, reply: Any) -> None:
        if (usage := get(reply, "usage")) is None:
            return
        for name, paths in _USAGE.items():
            for path in paths:
                if type(count := get(usage, *path)) is int:
                    self._usage[name] = count
        for name, source in _USAGE_BESIDE_INPUT.items():
            if type(count := get(usage, source)) is int:
                # Gateways pass these on in OpenAI's shape, where `prompt_tokens` holds them already.
                (self._beside_input if get(usage, "prompt_tokens") is None else self._usage)[name] = count

    def _read_choices(self, reply: Any) -> bool:
        choices = get_list(reply, "choices")
        is_reply = not choices and get(reply, "usage") is not None
        for position, choice in enumerate(choices):
            index = get(choice, "index") or position
            if (delta := get(choice, "delta")) is not None:
                self._read_delta(index, delta)
            elif (message := get(choice, "message")) is not None:
                fields = {name: get(message, name) for name in ("content", "tool_calls", "refusal")}
                self._whole.append(to_message({"role": "assistant", **fields}) or {"role": "assistant", "parts": []})
            elif get(choice, "finish_reason") or get(reply, "object") == "text_completion":
                self._extend(index, "text", "text", get_text(choice, "text"))
            else:
                continue
            is_reply = True
            if index and type(index) is int:
                self._choices = max(self._choices, index + 1)
            if reason := get_text(choice, "finish_reason"):
                self._finish_reasons[index] = reason
        return is_reply

    def _read_delta(self, choice: int, delta: Any) -> None:
        self._extend(choice, "text", "text", get_text(delta, "content") or get_text(delta, "refusal"))
        for call in get_list(delta, "tool_calls"):
            key = get(call, "index")
            self._open_tool_call(choice, key, get_text(call, "id"), get_text(call, "function", "name"))
            self._extend(choice, key, "tool_call", get_text(call, "function", "arguments"))

    def _read_responses_event(self, kind: str, event: Any) -> None:
        key = get(event, "output_index")
        if kind == "response.output_text.delta":
            self._extend(0, key, "text", get_text(event, "delta"))
        elif (response := get(event, "response")) is not None and not self.read(response):
            self._read_summary(response)

    def _read_anthropic_event(self, kind: str, event: Any) -> None:
        key, delta = get(event, "index"), get(event, "delta")
        if kind == "message_start":
            self._read_summary(get(event, "message"))
            self._usage.pop("output_tokens", None)  # a placeholder until the last event
        elif kind == "message_delta":
            self._read_summary(delta)
            self.read_usage(event)
        elif kind == "content_block_start":
            for part in to_parts([get(event, "content_block")]):
                if part["type"] == "tool_call":
                    self._open_tool_call(0, key, part["id"], part["name"])
        elif kind == "content_block_delta":
            self._extend(0, key, "text", get_text(delta, "text"))
            self._extend(0, key, "reasoning", get_text(delta, "thinking"))
            if key in self._blocks.get(0, ()):  # else the input of a tool that the server runs
                self._extend(0, key, "tool_call", get_text(delta, "partial_json"))

    def _open_tool_call(self, choice: int, key: object, call_id: str | None, name: str | None) -> None:
        blocks = self._blocks.setdefault(choice, {})
        if name and key in blocks and call_id not in (None, blocks[key].call_id):
            self._blocks[choice] = blocks = {object() if k == key else k: b for k, b in blocks.items()}  # index reused
        block = blocks.setdefault(key, _Block("tool_call"))
        block.call_id, block.name = block.call_id or call_id, block.name or name

    def _extend(self, choice: int, key: object, kind: str, text: str | None) -> None:
        if not text:
            return
        if self._room <= 0:
            self._capture.truncated = True
            return
        self._room -= len(text)
        try:
            self._blocks[choice][key].pieces.append(text)
        except KeyError:
            self._blocks.setdefault(choice, {})[key] = _Block(kind, pieces=[text])
