"""The one place that talks to a chat model, at any OpenAI-compatible endpoint.

    with Chat(ChatModel(model="gpt-5-mini"), Meter(prices, cap_usd=2)) as chat:
        reply = chat.ask([{"role": "user", "content": "..."}], Shape)   # reply.value is a Shape
        replies = chat.each(lambda messages: chat.ask(messages, Shape), many)

`EndpointError` concerns one question, and a later try may work. `CapReachedError` means that nothing was sent.
Any other `SpanvetError` means that no question can succeed, as with a wrong key.
"""

from __future__ import annotations

import json
import random
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from functools import cached_property
from threading import BoundedSemaphore, Event, Lock
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, overload
from weakref import WeakValueDictionary

from pydantic import BaseModel, Field, JsonValue, field_validator

from spanvet.credentials import hosts_only, without_secrets
from spanvet.endpoints import Endpoint, EndpointError, is_passing, post
from spanvet.errors import SpanvetError
from spanvet.replies import parsed, schema_of, text_of
from spanvet.spending import CapReachedError, Meter, Usage

if TYPE_CHECKING:
    from openai import APIError, OpenAI

    from spanvet.store.cache import Cache

__all__ = ["CapReachedError", "Chat", "ChatModel", "EndpointError", "Messages", "Meter", "Reply", "tokens_in"]

Messages = Sequence[Mapping[str, str]]  # each with a role and a content
M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")
R = TypeVar("R")
BYTES_PER_TOKEN = 3.5
_FORMATS = ("json_schema", "json_object", "none")
_OURS = ("model", "messages", "stream", "n", "response_format", "temperature", "max_tokens", "max_completion_tokens")
_LONGEST_WAIT_SECONDS = 120
_FAILURES_BEFORE_A_TEST = 5
_LEAST_CONTEXT = 2000
_TEST: Messages = [{"role": "system", "content": "This is a test."}, {"role": "user", "content": "Reply briefly."}]


class ChatModel(Endpoint):
    """A chat model, and how hard it may be driven."""

    model: str = Field(min_length=1)
    """The model's name at the endpoint."""
    temperature: float | None = Field(0, ge=0, le=2)
    """Left out for a model that takes none."""
    max_output_tokens: int = Field(4096, ge=16)
    """The most that a reply may take, a reasoning model's thoughts included."""
    parameters: dict[str, JsonValue] = Field(default_factory=dict)
    """More members for each request, such as `reasoning_effort`."""
    structured_output: Literal["json_schema", "json_object", "none"] = "json_schema"
    """The first way to ask for JSON. If the server rejects it, the next is tried."""
    concurrency: int = Field(8, ge=1, le=256)
    """How many requests may be under way at once."""
    requests_per_minute: float | None = Field(None, gt=0)
    """Requests are spaced so as to stay below this."""
    tokens_per_minute: float | None = Field(None, gt=0)
    """Requests are spaced so that their input tokens stay below this."""
    timeout_seconds: float = Field(120, gt=0)
    """How long one request may take."""

    @field_validator("parameters")
    @classmethod
    def _not_ours(cls, parameters: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := [name for name in parameters if name in _OURS]:
            raise ValueError(f"spanvet sets {taken[0]!r} itself; see `temperature` and `max_output_tokens`")
        return parameters

    @property
    def identity(self) -> str:
        """All that decides a reply, besides the question."""
        return json.dumps([self.url, self.model, self.temperature, self.parameters], sort_keys=True)


@dataclass(frozen=True)
class Reply(Generic[T]):
    value: T
    model: str  # as the server names it, which is often with a date
    cost_usd: float | None  # when it was first given, with a try that failed; None if the model has no price


@dataclass(frozen=True)
class _Manner:
    """What a server accepts."""

    form: str
    limit: str = "max_tokens"
    takes_temperature: bool = True
    takes_system: bool = True

    def after(self, complaint: str) -> _Manner:
        """The manner that meets a server's complaint, or this one if it names nothing that can be left out."""
        if "max_completion_tokens" in complaint and self.limit == "max_tokens" and "context" not in complaint:
            return replace(self, limit="max_completion_tokens")
        if "temperature" in complaint and self.takes_temperature:
            return replace(self, takes_temperature=False)
        if re.search(r"system\W+(role|message|prompt)|support 'system'|roles must alternate", complaint):
            return replace(self, takes_system=False)
        return self.plainer() if re.search("response.format|json.schema|json.object|json.mode", complaint) else self

    def plainer(self) -> _Manner:
        return replace(self, form=_FORMATS[min(_FORMATS.index(self.form) + 1, len(_FORMATS) - 1)])


class _RejectedError(EndpointError):
    """The server takes the request to be at fault."""

    def __init__(self, status: int, complaint: str) -> None:
        is_long = status == 413 or re.search("context.(length|size|window)|too long", complaint.lower())
        super().__init__(f"the server answered {status}" + (": the text is too long for the model" if is_long else ""))
        self.complaint = complaint  # it may quote the question, so it is shown only for a test


class Chat:
    """Threads may share one, and its limits hold for them all. With a `cache`, no question is paid for twice."""

    def __init__(self, model: ChatModel, meter: Meter | None = None, cache: Cache | None = None) -> None:
        self.model, self.meter, self._cache = model, meter or Meter(), cache
        self._space = f"chat {model.identity}"
        self._manner = _Manner(model.structured_output)
        self._slots = BoundedSemaphore(model.concurrency)
        self._lock, self._first = Lock(), Lock()
        self._stopped = Event()
        self._asking: WeakValueDictionary[str, Lock] = WeakValueDictionary()
        self._fatal: SpanvetError | None = None
        self._has_answered = False
        self._failures = 0  # in a row
        self._next_start = self._paused_until = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections. A later question opens new ones."""
        if client := vars(self).pop("_client", None):
            client.close()

    @overload
    def ask(self, messages: Messages) -> Reply[str]: ...
    @overload
    def ask(self, messages: Messages, shape: type[M]) -> Reply[M]: ...
    def ask(self, messages: Messages, shape: type[M] | None = None) -> Reply[Any]:
        """The reply as text, or as a `shape`. One that the shape's validators reject is asked for once more."""
        asked = with_schema(messages, shape)
        with self._lock:  # of two equal questions, the second waits for the first one's answer
            turn = self._asking.setdefault(json.dumps(asked), Lock()) if self._cache else nullcontext()
        with turn:
            if known := self.known(messages, shape):
                self.meter.count_reuse()
                return known
            return self._fresh(asked, shape)

    def complete(self, messages: Sequence[Mapping[str, Any]]) -> tuple[Any, float | None, int]:
        """The server's answer as it is and never from the cache, with its cost and the nanoseconds that it took."""
        _ = self._client  # loading it is no part of the answer's time
        began = time.monotonic_ns()
        costs: list[float | None] = []
        return self._answer(messages, None, costs), costs[-1], time.monotonic_ns() - began

    def _fresh(self, asked: Messages, shape: type[BaseModel] | None) -> Reply[Any]:
        problem = None
        costs: list[float | None] = []
        for _ in range(2):
            again = f"\n\nAn earlier reply {problem}. Reply in the form that was asked for." if problem else ""
            answer = self._answer([*asked[:-1], {**asked[-1], "content": asked[-1]["content"] + again}], shape, costs)
            # Some servers drop what their context cannot hold, and say nothing. No word is less than a token.
            words = sum(len(message["content"].split()) for message in asked)
            if (usage := _usage(answer)) and _LEAST_CONTEXT <= usage.input_tokens < 0.9 * words:
                raise EndpointError(f"the text is too long for the server, which read {usage.input_tokens:,} tokens")
            try:
                text = text_of(answer)
                value = parsed(text, shape) if shape else text
            except ValueError as error:
                problem = str(error)
                continue
            cost = None if None in costs else sum(filter(None, costs), 0.0)
            reply = Reply(value, str(answer.get("model") or self.model.model), cost)
            if self._cache:
                self._cache.put(self._space, {json.dumps(asked): json.dumps([text, reply.model, cost]).encode()})
            return reply
        raise EndpointError(f"the reply {problem}")

    def known(self, messages: Messages, shape: type[BaseModel] | None = None) -> Reply[Any] | None:
        """What `ask` would take from the cache."""
        if self._cache:
            for stored in self._cache.get(self._space, [json.dumps(with_schema(messages, shape))]).values():
                text, model, cost = json.loads(stored)
                with suppress(ValueError):  # the shape may have become stricter
                    return Reply(parsed(text, shape) if shape else text, model, cost)
        return None

    def each(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`work` on each item, begun in order and `concurrency` at a time.

        After an exception or an interrupt no request begins, and those under way are awaited, as they are paid for.
        """
        with ThreadPoolExecutor(self.model.concurrency, "spanvet-model") as pool:
            try:
                return list(pool.map(work, items))
            except CapReachedError:  # the meter stops the others
                raise
            except BaseException:
                self._stopped.set()
                pool.shutdown(cancel_futures=True)
                self._stopped.clear()
                raise

    @cached_property
    def _client(self) -> OpenAI:
        return self.model.client(f"The model {self.model.model}", retries=0)

    def _answer(self, messages: Messages, shape: type[BaseModel] | None, costs: list[float | None]) -> Any:
        """Until the server has answered once, questions go one by one, so that wrong settings cost one request."""
        with self._slots:
            with nullcontext() if self._has_answered else self._first:
                if not self._has_answered:
                    return self._examined(messages, shape, costs)
            return self._examined(messages, shape, costs)

    def _examined(self, messages: Messages, shape: type[BaseModel] | None, costs: list[float | None]) -> Any:
        """After a failure, a short test tells a fault of this question from one that every question would meet."""
        try:
            try:
                return self._adapted(messages, shape, costs)
            except EndpointError as error:
                self._failures += 1
                if self._stopped.is_set() or (self._has_answered and self._failures < _FAILURES_BEFORE_A_TEST):
                    raise
                manner = self._manner
                self._test(shape)
                if self._manner == manner or not isinstance(error, _RejectedError):
                    raise
            return self._adapted(messages, shape, costs)
        except SpanvetError as error:
            self._fatal = self._fatal if isinstance(error, CapReachedError) else error
            raise

    def _test(self, shape: type[BaseModel] | None) -> None:
        while True:
            try:
                self._adapted(with_schema(_TEST, shape), shape, [])
                return
            except _RejectedError as error:
                if not shape or self._manner.plainer() == self._manner:
                    complaint = without_secrets(hosts_only(error.complaint), self.model.secrets())[:300]
                    raise SpanvetError(f"{self._named} rejects even a short test: {complaint}") from None
                self._manner = self._manner.plainer()
            except EndpointError as error:
                raise SpanvetError(
                    f"{self._named} is not available: {error}. Check `base_url`, or try later."
                ) from None

    @property
    def _named(self) -> str:
        return f"The model {self.model.model} at {self._client.base_url.netloc.decode()}"

    def _adapted(self, messages: Messages, shape: type[BaseModel] | None, costs: list[float | None]) -> Any:
        """Repeats a request while it fails for a passing reason, or for a parameter that can be done without."""
        import openai

        attempt = 0
        while True:
            manner = self._manner
            try:
                if answer := self._send(self._body(manner, messages, shape), costs):
                    return answer
                self._wait("the server's answer was no chat completion", attempt)
            except openai.APIError as error:
                status = getattr(error, "status_code", 0)
                # Once the manner has worked, a complaint that names a parameter only quotes the request.
                may_be_manner = status in (400, 422, 500, 501) and not self._has_answered
                if may_be_manner and (other := manner.after(error.message.lower())) != manner:
                    self._manner = other
                    continue
                self._wait_after(error, status, attempt)
            attempt += 1

    def _wait_after(self, error: APIError, status: int, attempt: int) -> None:
        """Raises, unless the request is to be repeated."""
        import openai

        if status in (400, 413, 422) or (status == 403 and self._has_answered):
            raise _RejectedError(status, error.message) from None
        if error.code == "insufficient_quota" or status == 402:
            raise SpanvetError(f"{self._named} answered {status}: the account has no credit left.") from None
        if status and not is_passing(status):  # the body is left out, as it may quote the key
            of_key = "the key, and `api_key_env`, which names its variable"
            advice = of_key if status in (401, 403) else "`model`, and `base_url`, which often ends in /v1"
            raise SpanvetError(f"{self._named} answered {status}. Check {advice}.") from None
        silence = "timed out" if isinstance(error, openai.APITimeoutError) else "could not be reached"
        problem = f"the server answered {status}" if status else f"the server {silence}"
        asked = _retry_after(error.response.headers) if isinstance(error, openai.APIStatusError) else None
        if asked is not None and asked > _LONGEST_WAIT_SECONDS:
            raise SpanvetError(f"{self._named} answered {status}, and asks for a wait of {asked:,.0f} seconds.")
        self._wait(problem, attempt, asked, is_for_all=status == 429 or asked is not None)

    def _wait(self, problem: str, attempt: int, asked: float | None = None, *, is_for_all: bool = False) -> None:
        seconds = min(0.5 * 2**attempt, 30) * random.uniform(1, 1.25) if asked is None else asked
        if is_for_all:
            with self._lock:
                self._paused_until = max(self._paused_until, time.monotonic() + seconds)
        if attempt >= self.model.retries:
            raise EndpointError(problem) from None
        self._stopped.wait(seconds)

    def _body(self, manner: _Manner, messages: Messages, shape: type[BaseModel] | None) -> dict[str, Any]:
        if not manner.takes_system and messages[0]["role"] == "system":
            joined = messages[: 2 if len(messages) > 1 and messages[1]["role"] == "user" else 1]
            first = {"role": "user", "content": "\n\n".join(message["content"] for message in joined)}
            messages = [first, *messages[len(joined) :]]
        body: dict[str, Any] = {"model": self.model.model, "messages": messages, **self.model.parameters}
        body[manner.limit] = self.model.max_output_tokens
        if manner.takes_temperature and self.model.temperature is not None:
            body["temperature"] = self.model.temperature
        if shape and manner.form != "none":
            schema = {"json_schema": {"name": "reply", "strict": True, "schema": schema_of(shape)}}
            body["response_format"] = {"type": manner.form, **(schema if manner.form == "json_schema" else {})}
        return body

    def _send(self, body: dict[str, Any], costs: list[float | None]) -> Any:
        import openai

        client, tokens = self._client, tokens_in(body["messages"])
        # No token is shorter than a byte.
        most = Usage(len(json.dumps(body, ensure_ascii=False).encode()), self.model.max_output_tokens)
        with self.meter.holding(self.model, most):
            self._await_turn(tokens)
            try:
                answer = post(client, "/chat/completions", body)
            except openai.APITimeoutError:  # the server may have done the work, and charged for it
                costs.append(self.meter.charge(self.model, Usage(tokens, 0), is_estimate=True))
                raise
            except ValueError:  # said to be JSON, but broken
                answer = None
            if not (isinstance(answer, dict) and answer.get("choices")):
                return None
            counted = _usage(answer)
            usage = counted or Usage(tokens, round(len(json.dumps(answer["choices"])) / BYTES_PER_TOKEN))
            costs.append(self.meter.charge(self.model, usage, is_estimate=not counted))
        self._has_answered, self._failures = True, 0
        return answer

    def _await_turn(self, tokens: int) -> None:
        limits = ((1, self.model.requests_per_minute), (tokens, self.model.tokens_per_minute))
        gap = max((60 * used / limit for used, limit in limits if limit), default=0)
        while not (self._fatal or self._stopped.is_set()):
            with self._lock:
                now = time.monotonic()
                if (wait := max(self._next_start, self._paused_until) - now) <= 0:
                    self._next_start = now + gap
                    return
            self._stopped.wait(wait)
        raise self._fatal or EndpointError("the run was stopped")


def with_schema(messages: Messages, shape: type[BaseModel] | None) -> list[dict[str, str]]:
    """The messages as they are sent. They state the shape, as many servers don't tell the model of it."""
    sent = [{**message, "content": message["content"].encode(errors="replace").decode()} for message in messages]
    if shape:
        schema = json.dumps(schema_of(shape), ensure_ascii=False, separators=(",", ":"))
        system = sent.pop(0)["content"] + "\n\n" if sent[0]["role"] == "system" else ""
        demand = f"Reply with one JSON object and nothing else. It must fit this JSON Schema:\n{schema}"
        sent.insert(0, {"role": "system", "content": system + demand})
    return sent


def tokens_in(messages: Messages) -> int:
    """An estimate, from the length."""
    return round(sum(len(message["content"].encode(errors="replace")) for message in messages) / BYTES_PER_TOKEN)


def _usage(answer: dict[str, Any]) -> Usage | None:
    try:
        usage = answer["usage"]
        given = int(usage["prompt_tokens"])
        # Some servers count a model's thoughts in the total alone.
        written = max(int(usage["completion_tokens"]), int(usage.get("total_tokens") or 0) - given, 0)
        cached = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return Usage(given, written, cached) if given > 0 else None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d*)?", value := headers.get(name, "")):
            return float(value) / per_second
    try:
        return max(parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time(), 0)
    except ValueError:
        return None
