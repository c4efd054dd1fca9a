"""What the spans of an agent, a tool and a model call record."""

from typing import Any

from opentelemetry.trace import SpanKind

from spanvet.sdk._call import Call, Target
from spanvet.sdk._capture import well_formed
from spanvet.sdk._messages import Message, get, get_text, text_message, to_messages, to_parts, to_tool_definitions
from spanvet.sdk._record import (
    INPUT_MESSAGES,
    OUTPUT_MESSAGES,
    SYSTEM_INSTRUCTIONS,
    TOOL_ARGUMENTS,
    TOOL_DEFINITIONS,
    TOOL_RESULT,
)
from spanvet.sdk._reply import Reply
from spanvet.sdk.sealing import guard

_USER_TEXT = (
    *("user_message", "user_input", "user_query", "user_question", "user_prompt", "user_text", "message", "question"),
    *("query", "prompt", "input", "text", "utterance", "user_msg", "msg", "request", "task", "content"),
)
_SYSTEM_TEXT = ("system", "system_prompt", "system_message", "instructions")
_CONTEXT = (*_SYSTEM_TEXT, "tools")
_MODEL_NAME = ("model", "model_name", "model_id", "deployment")
_REQUEST_NUMBERS = {name: f"gen_ai.request.{name}" for name in ("temperature", "top_p", "max_tokens", "seed")}
_REQUEST_NUMBERS |= dict.fromkeys(("max_completion_tokens", "max_output_tokens"), "gen_ai.request.max_tokens")
_NOT_USER_TEXT = (*_SYSTEM_TEXT, *_MODEL_NAME, "id", "user", "session", "path", "url")


def _model_in(source: Any) -> str | None:
    if source is None or (type(source) is dict and source.keys().isdisjoint(_MODEL_NAME)):
        return None
    return next(filter(None, (get_text(source, name) for name in _MODEL_NAME)), None)


class ToolCall(Call):
    def describe(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        for value in (*args[:2], *kwargs.values()):  # a framework's context object knows the id of the call
            kind = type(value).__name__
            if ("Context" in kind or kind == "ToolRuntime") and (call_id := get_text(value, "tool_call_id")):
                return target.name, target.facts | {"gen_ai.tool.call.id": call_id}
        return target.name, target.facts

    def take_input(self, arguments: dict[str, Any]) -> None:
        self.record.add_content(TOOL_ARGUMENTS, arguments)

    def read_output(self, result: Any) -> None:
        self.record.add_content(TOOL_RESULT, result)

    def read_stream_end(self, result: Any) -> None:
        if self.items or self.record.error_message is None:
            super().read_stream_end([] if result is None else result)


class AgentCall(Call):
    """Takes messages and gives a reply, where its arguments and result can be read that way."""

    follows_returned_streams = True
    _reply: Reply | None = None

    @property
    def reply(self) -> Reply:
        if self._reply is None:
            self._reply = Reply(self.record.capture)
        return self._reply

    def user_text(self, arguments: dict[str, Any]) -> str | None:
        for name in _USER_TEXT:
            if isinstance(text := arguments.get(name), str):
                return text
        texts = [
            value
            for name, value in arguments.items()
            if type(value) is str
            and not (name in _NOT_USER_TEXT or name.endswith(("_id", "Id")) or self.is_secret(name, value))
        ]
        return texts[0] if len(texts) == 1 else None

    def is_user_text_named(self, arguments: dict[str, Any]) -> bool:
        return any(isinstance(arguments.get(name), str) for name in _USER_TEXT)

    def awaits_user(self, last: Message) -> bool:
        """Whether a history that ends so lacks this turn's question."""
        return last["role"] in ("assistant", "system") and all(part["type"] != "tool_call" for part in last["parts"])

    def chat(self, arguments: dict[str, Any]) -> list[Message]:
        """The messages in the first argument that is a list of them, or is a graph's state that holds one."""
        for value in (arguments.get("messages"), *arguments.values()):
            if messages := to_messages(value.get("messages") if isinstance(value, dict) else value):
                return messages
        return []

    def take_input(self, arguments: dict[str, Any]) -> None:
        self.record.add_content(self.read_input, arguments)

    def read_input(self, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            if self.is_secret(name, value):
                self.record.capture.hide(value)
        messages = self.chat(arguments)
        has_text = not messages or self.awaits_user(messages[-1]) or self.is_user_text_named(arguments)
        text = self.user_text(arguments) if has_text else None
        if text is not None and messages[-1:] != [turn := text_message("user", text)]:
            messages.append(turn)
        if messages:
            self.record.add_content(INPUT_MESSAGES, messages)
        else:
            super().take_input(arguments)

    def read_output(self, result: Any) -> None:
        if isinstance(result, str):
            self.record.add_content(self._read_reply_text, result)
        elif not (self.reply.read(result) and self._add_reply()):
            super().read_output(result)

    def _read_reply_text(self, text: str) -> None:
        self.record.add_content(OUTPUT_MESSAGES, [text_message("assistant", text)])

    def take_texts(self, pieces: list[str]) -> None:
        self.reply.read("".join(pieces))

    def take_item(self, item: Any) -> None:
        if not self.reply.read(item) and self.record.captures:
            self.record.settle()
            self.keep_item(item)

    def take_stream_end(self, result: Any) -> None:
        if self._reply is None and result is None and (text := "".join(self.texts)):
            self.read_output(text)
        else:
            self.pass_on_texts()
            self.read_stream_end(result)

    def read_stream_end(self, result: Any) -> None:
        if self.items:
            super().read_output(self.items)
        if not self._add_reply() and not self.items:
            self.read_output(result)

    def _add_reply(self) -> bool:
        if messages := self.reply.messages():
            self.record.add_content(OUTPUT_MESSAGES, messages)
        return bool(messages)


class ModelCall(AgentCall):
    """Reads messages as an agent does, and also the request's settings and the usage."""

    span_kind = SpanKind.CLIENT

    def describe(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        passed = target.parameters.named(args, kwargs)
        settings = target.parameters.defaults | passed
        facts = {
            _REQUEST_NUMBERS[name]: value
            for name, value in settings.items()
            if name in _REQUEST_NUMBERS and type(value) in (int, float)
        }
        instance = args[0] if args and target.parameters.is_method else None
        declared = target.facts.get("gen_ai.request.model")
        if model := _model_in(passed) or declared or _model_in(settings) or _model_in(instance):
            facts["gen_ai.request.model"] = model = well_formed(str.__str__(model))
        self._defaults = target.parameters.defaults
        return f"chat {model}" if model else "chat", target.facts | facts

    def awaits_user(self, last: Message) -> bool:
        return False  # a string beside a model's messages is more likely a setting, such as `tool_choice`

    def take_input(self, arguments: dict[str, Any]) -> None:
        super().take_input(arguments)
        settings = self._defaults | arguments
        if context := {name: settings[name] for name in _CONTEXT if name in settings}:
            self.record.add_content(self._read_context, context)

    def _read_context(self, arguments: dict[str, Any]) -> None:
        if instructions := [part for name in _SYSTEM_TEXT for part in to_parts(arguments.get(name))]:
            self.record.add_content(SYSTEM_INSTRUCTIONS, instructions)
        if definitions := to_tool_definitions(get(arguments, "tools")):
            self.record.add_content(TOOL_DEFINITIONS, definitions)

    def take_item(self, item: Any) -> None:
        guard.check_reply(item)
        super().take_item(item)

    def read_output(self, result: Any) -> None:
        guard.check_reply(result)
        super().read_output(result)
        if type(result) is not str:
            self._read_facts(result)

    def read_stream_end(self, result: Any) -> None:
        super().read_stream_end(result)
        self._read_facts(result)

    def _read_facts(self, result: Any) -> None:
        self.reply.read_usage(result)  # also from a result of the application's own shape
        self.record.facts |= self.reply.facts()
