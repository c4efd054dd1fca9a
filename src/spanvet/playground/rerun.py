"""Sends a stored call's prompt again, edited, and scores both replies. A tool that the model asks for does not run."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from spanvet.checks import Check
from spanvet.checks.judges import require_models
from spanvet.checks.judges.panel import Panel
from spanvet.checks.judges.rubric import JudgeModel, least_cap
from spanvet.endpoints import EndpointError
from spanvet.errors import SpanvetError
from spanvet.models import BYTES_PER_TOKEN, Chat, ChatModel
from spanvet.playground import trying
from spanvet.playground.calls import Answer, Message, Request, StoredCall, facts_of
from spanvet.replies import text_of
from spanvet.runs.results import STATUSES
from spanvet.sessions import assemble, traces
from spanvet.sessions.cost import Prices
from spanvet.spending import Bill, Usage
from spanvet.store import Store
from spanvet.store.banned import holding_off_forget

col = pl.col
_USUAL_REPLY_TOKENS = 300


@dataclass(frozen=True)
class Scored:
    answer: Answer
    verdicts: dict[str, tuple[str, str | None]]  # by check: the worst status on this turn, with its reason


@dataclass(frozen=True)
class Outcome:
    before: Scored
    after: Scored
    spent: Bill


def _answered(chat: Chat, prompt: Sequence[Message]) -> Answer:
    """It takes a reply that only asks for tools, too."""
    bill = chat.meter.bill
    before = replace(bill)
    try:
        answer, cost_usd, took_ns = chat.complete([message.as_sent() for message in prompt])
        message = _reply(answer)
    except EndpointError as error:
        raise SpanvetError(f"No reply from {chat.model.model}: {error}.") from None
    except ValueError as error:
        raise SpanvetError(f"The reply of {chat.model.model} {error}.") from None
    is_counted = bill.estimated == before.estimated
    return Answer(
        message,
        str(answer.get("model") or chat.model.model),
        bill.input_tokens - before.input_tokens if is_counted else None,
        bill.output_tokens - before.output_tokens if is_counted else None,
        cost_usd if is_counted else None,
        took_ns,
    )


def _reply(answer: Any) -> Message:
    try:
        said = answer["choices"][0]["message"]
        requests = tuple(
            Request(str(call.get("id") or f"call_{number}"), str(call["function"]["name"]), _arguments(call))
            for number, call in enumerate(said.get("tool_calls") or ())
        )
    except (AttributeError, LookupError, TypeError):
        raise ValueError("is no chat completion") from None
    is_silent = requests and not str(said.get("content") or "").strip()
    return Message("assistant", "" if is_silent else text_of(answer), requests)


def _arguments(call: dict[str, Any]) -> str:
    given = call["function"].get("arguments") or "{}"
    return given if isinstance(given, str) else json.dumps(given)


@dataclass(frozen=True)
class Rerun:
    """`edits` has new texts by their place in `call.prompt`. An emptied message goes, unless a tool call needs it.

    Both replies are scored as the end of their session: what came after the call is cut off.
    """

    store: Store
    call: StoredCall
    model: ChatModel
    edits: Mapping[int, str]
    checks: Sequence[Check] = ()

    @property
    def prompt(self) -> list[Message]:
        edited = (replace(one, text=self.edits.get(place, one.text)) for place, one in enumerate(self.call.prompt))
        prompt = [message for message in edited if message.text.strip() or message.requests or message.role == "tool"]
        if not prompt:
            raise SpanvetError("The prompt is empty. Leave some text in one of its messages.")
        return prompt

    def estimate(self) -> Bill:
        """Takes the new reply to be as long as the stored one. It sends nothing."""
        dry, stored = Panel(self.store, None, is_dry=True), self.call.answer
        if require_models(self.checks):
            self._scored(stored, dry, is_new=False)
            self._scored(replace(stored, message=replace(stored.message, text=f"{stored.message.text} …")), dry)
        sent = json.dumps([[message.as_sent() for message in self.prompt], self.call.tools], ensure_ascii=False)
        tokens = round(len(sent.encode(errors="replace")) / BYTES_PER_TOKEN)
        usage, bill = Usage(tokens, stored.output_tokens or _USUAL_REPLY_TOKENS), dry.estimate()
        bill.add([usage], dry.meter.price(self.model, [usage]), is_estimate=True)
        return bill

    def run(self) -> Outcome:
        tools: dict[str, Any] = {"tools": self.call.tools} if self.call.tools else {}
        settings = {"temperature": self.call.temperature, "parameters": self.model.parameters | tools}
        capped = [model for model in (self.model, *require_models(self.checks)) if isinstance(model, JudgeModel)]
        held = holding_off_forget(self.store, self.call.step["session_key"])
        with held, closing(Panel(self.store, least_cap(capped))) as panel:
            before = self._scored(self.call.answer, panel, is_new=False)
            with Chat(self.model.model_copy(update=settings), panel.meter) as caller:
                answer = _answered(caller, self.prompt)
            return Outcome(before, self._scored(answer, panel), panel.meter.bill)

    def _scored(self, answer: Answer, panel: Panel, *, is_new: bool = True) -> Scored:
        if not self.checks:
            return Scored(answer, {})
        items = self._session(answer, is_new)
        found = trying.scores(self.store, items, self.checks, panel)
        own = self.call.step
        is_about_it = (col("level") == "session") | (col("trace_id") == own["trace_id"]) & (
            (col("level") == "trace") | (col("span_id") == own["span_id"]) | (col("start_ns") >= own["start_ns"])
        )
        worst = found.filter(is_about_it).sort(col("status").cast(pl.Enum(STATUSES))).unique("check_name", keep="first")
        verdicts = worst.select("check_name", "status", "reason").rows_by_key("check_name", unique=True)
        return Scored(answer, {one.name: verdicts.get(one.name, ("skipped", "no such step")) for one in self.checks})

    def _session(self, answer: Answer, is_new: bool) -> pl.DataFrame:
        """The session's items, had it ended with this answer."""
        call, own = self.call, self.call.step
        prices = Prices(self.store.read_state("settings").get("settings", {}).get("prices", {}))
        fresh = traces.read(self._facts(answer, self.prompt if is_new else call.prompt), prices)
        empty = call.items.clear()
        fresh = assemble.with_session_keys(pl.concat([empty, fresh], how="diagonal_relaxed"))
        # The span that named the session may be among those that were cut off.
        fresh = fresh.with_columns(pl.lit(own[name]).alias(name) for name in ("session_key", "session_id", "service"))
        earlier = call.items.filter(~(col("trace_key") == own["trace_key"]).fill_null(False).cum_max())
        items = pl.concat([earlier, fresh.select(empty.columns).cast(empty.schema)])
        if is_new:
            # An edited message is also in the transcript, from the span that first had it.
            texts = {call.prompt[place].text: text for place, text in self.edits.items() if call.prompt[place].text}
            is_reply = col("trace_key").eq_missing(own["trace_key"]) & col("output").eq_missing(answer.message.text)
            output = pl.when(is_reply).then("output").otherwise(col("output").replace(texts))
            items = items.with_columns(col("input").replace(texts), output=output) if texts else items
        return assemble.sessions(items, earlier.filter("hidden", col("shape") == "call")["trace_key"], 0)

    def _facts(self, answer: Answer, prompt: Sequence[Message]) -> pl.DataFrame:
        """The call's trace up to the answer. Each tool that it asks for gets a span with no outcome."""
        call, start_ns = self.call, self.call.step["start_ns"]
        end_ns, is_call = start_ns + max(answer.duration_ns, 0), col("span_id") == call.step["span_id"]
        is_around = col("span_id").is_in(call.around)
        asked = [self._tool_span(n, request, end_ns) for n, request in enumerate(answer.message.requests, 1)]
        kept = call.spans.filter(is_around | (col("start_ns") < start_ns))
        spans = pl.concat([kept, pl.DataFrame(asked, kept.schema)])
        is_asked = col("span_id").is_in([span["span_id"] for span in asked])
        is_open = is_around | ((col("end_ns") > start_ns) & ~is_asked)
        given = {
            "prompt": json.dumps([message.as_sent() for message in prompt]),
            "reply": json.dumps([answer.message.as_sent()]),
            "finish_reason": "tool_calls" if asked else "stop",
            **{name: getattr(answer, name) for name in ("model", "input_tokens", "output_tokens")},
        }
        later = ("instructions", "reply", "output", "result", "error")
        return (
            facts_of(self.store, spans, call.logs)
            .with_columns(
                pl.when(~is_open).then(col(*later)).name.keep(),
                failed=pl.when(is_around).then(False).when(~is_asked).then("failed"),
                end_ns=pl.when(is_open).then(end_ns).otherwise("end_ns"),
            )
            .with_columns(
                pl.when(is_call).then(pl.lit(value)).otherwise(name).alias(name) for name, value in given.items()
            )
        )

    def _tool_span(self, number: int, request: Request, at_ns: int) -> dict[str, Any]:
        named = {"name": request.name, "call.id": request.call_id, "call.arguments": request.arguments}
        attributes = {"gen_ai.operation.name": "execute_tool"} | {f"gen_ai.tool.{k}": v for k, v in named.items()}
        row = self.call.spans.filter(span_id=self.call.step["span_id"]).row(0, named=True)
        return row | {
            "span_id": f"unrun-{number}",
            "name": f"execute_tool {request.name}",
            "start_ns": at_ns + 1,
            "end_ns": at_ns + 1,
            "status": "unset",
            "dropped_attributes": 0,
            "events": [],
            "attributes": [{"key": key, "type": "string", "value": value} for key, value in attributes.items()],
        }
