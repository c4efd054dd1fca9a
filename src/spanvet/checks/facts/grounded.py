"""The check that a reply's facts come from somewhere."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, get_args

import polars as pl
from pydantic import BeforeValidator, Field

from spanvet import placeholders
from spanvet.checks.base import Check, Layer, Texts
from spanvet.checks.facts import mentions, quotations
from spanvet.checks.facts.mentions import ADDRESS, FIGURE, MAYBE_ADDRESS, Fact, FactKind
from spanvet.checks.facts.sources import (
    WAS_GIVEN,
    concluded,
    gaps,
    in_turn,
    replies_of,
    sources_of,
    unrecorded,
    with_earlier_replies,
)
from spanvet.checks.facts.workings import Ledger
from spanvet.checks.scope import Scope, named
from spanvet.documents import as_list, spelled

col = pl.col
_MENTION = {"mention": pl.String, "is_address": pl.Boolean}
_FACT = {**_MENTION, "place": pl.Int64}  # a range, or a list without spaces, has several
_CODE = r"(?s)```(?:[a-ik-zA-Z]|j[^s]|js[^o])[\w+#-]*\n.*?```"  # a program's figures claim nothing; those of JSON do
_NOT_CLAIMED = (
    r"(?m)^[ \t>#*_-]*(?:[0-9]{1,3}[.)]|[0-9]{1,2}(?:\.[0-9]{1,2})+[.)])[*_]*[ \t]"  # list numbering
    r"|\[\^?[0-9]{1,3}\]|24/7|&#?[0-9a-z]+;"
    r"|(?i:option|step|item|passenger|no\.|schritt|étape|paso) #?[0-9]{1,2}[:)]"
    r"|\((?i:e\.g\.|for example|such as|z\. ?B\.|p\. ?ej\.|par ex)[^()$€£%\n]*\)"
)


def _kinds(value: Any) -> Any:
    return [spelled(kind).replace("e_mail", "email").removesuffix("s") for kind in as_list(value)]


class Grounded(Check):
    """Passes if the figures, ids, links and quotations in the replies come from what the agent was given."""

    default_layer: ClassVar[Layer] = "facts"
    reads_earlier_turns = True

    type: Literal["grounded"] = "grounded"
    facts: Annotated[tuple[FactKind, ...], BeforeValidator(_kinds), Field(min_length=1)] = get_args(FactKind)
    """The kinds of fact to check; by default all."""
    allow: Texts | None = None
    """Facts that need no source, such as your hotline's number, in any spelling. `*` stands for any text."""
    arithmetic: bool = True
    """Accept what the agent worked out from its sources: sums, differences, products, shares and counts."""

    def evaluate(self, scope: Scope) -> pl.DataFrame:
        replies = replies_of(with_earlier_replies(scope))
        stating = replies.filter(col("text").str.contains(f'[0-9"“„«「]|{MAYBE_ADDRESS}'))
        prose = col("text").str.replace_all(_CODE, " ").str.replace_all(_NOT_CLAIMED, " ")
        stating = stating.with_columns(text=prose)
        sources = sources_of(scope, stating)
        claims, quoted = self._claims(stating), quotations.found_in(stating.filter("quotation" in self.facts))
        unsupported = pl.concat([_unsupported(claims, sources), quotations.unsupported(quoted, sources)])
        if self.allow:
            unsupported = unsupported.filter(~named(col("mention").str.to_lowercase(), [*map(str.lower, self.allow)]))
        unsupported = unsupported.join(stating, on="reply", maintain_order="left")
        if self.arithmetic:
            worked_out = _worked_out(unsupported, stating, sources)
            unsupported = unsupported.join(worked_out, on=["reply", "mention"], how="anti", maintain_order="left")

        where = in_turn(scope)
        claim = pl.format("the {} “{}”{}", "fact", col("mention").str.head(120), where)
        doubted = unsupported.join(
            gaps(scope, unsupported.unique("reply")), on="reply", how="left", maintain_order="left"
        )
        doubted = _with_redaction(doubted, sources, has_patterns="*" in "".join(self.allow or ()))
        findings = doubted.sort("reply", maintain_order=True).select(
            "subject",
            "span_id",
            is_sure=col("gap").is_null(),
            reason=pl.coalesce(
                pl.format("{} has no recorded source, but {}", claim, "gap"),
                pl.format("{} is in none of the sources", claim),
            ),
        )
        stated = pl.concat(found.select("subject", "mention") for found in (claims, quoted))
        passes = stated.group_by("subject").agg(
            col("mention").first().str.head(120), others=col("mention").n_unique() - 1
        )
        passes = passes.select(
            "subject",
            reason=pl.when(col("others") == 0)
            .then(pl.format("“{}” has a source", "mention"))
            .otherwise(pl.format("“{}” and {} more have a source", "mention", "others")),
        )
        findings = pl.concat([findings, unrecorded(scope, replies)])
        return concluded(scope, findings, passes, "no figure, id, link or quotation is stated")

    def _claims(self, replies: pl.DataFrame) -> pl.DataFrame:
        """Each fact that a reply states, with its `place` among those of its mention."""
        found = _mentions(replies, apart=True)
        allowed = set(_offered(_mentions(pl.DataFrame({"text": self.allow})))["key"]) if self.allow else set()
        hidden = replies["text"].str.extract_all(placeholders.of("email")).explode().drop_nulls()
        emails = set(hidden.str.extract(placeholders.PATTERN, 2))  # a placeholder's digest reads as an id
        read = [
            (mention, is_address, place, kind)
            for mention, is_address, place, fact in _facts(found)
            if (kind := "email" if mention in emails else fact.kind) in self.facts
            and _is_claim(fact)
            and (not allowed or allowed.isdisjoint(mentions.wants(fact)))
        ]
        facts = pl.DataFrame(read, {**_FACT, "fact": pl.String}, orient="row")
        return found.join(facts, on=[*_MENTION], maintain_order="left_right").with_row_index("claim")


def _with_redaction(claims: pl.DataFrame, sources: pl.DataFrame, *, has_patterns: bool) -> pl.DataFrame:
    """Gives a `gap` to each unsupported claim whose source may be in a placeholder, or in the clear while it is not."""
    text, mention = col("text"), col("mention")
    by_session = sources.join(claims, on="session_key", how="semi").group_by("session_key")
    hiding = by_session.agg(
        by_key=col("row").filter(text.str.contains(placeholders.OF_KEY)).min(),
        email=col("row").filter(text.str.contains(placeholders.OF_EMAIL)).min(),
        number=col("row").filter(text.str.contains(f"{placeholders.UNEVEN}|{placeholders.of('iban')}")).min(),
    )
    uneven = text.str.extract_all(placeholders.UNEVEN).list.join("")
    is_hidden = mention.str.contains(f"^{placeholders.DIGEST}$")
    is_open = (
        (col("by_key") < col("until"))
        | ((col("email") < col("until")) & mention.str.contains(placeholders.PART_OF_EMAIL) & ~is_hidden)
        | ((col("number") < col("until")) & col("fact").is_in(["number", "id"]) & ~is_hidden)
        | (is_hidden & (uneven.str.contains(mention, literal=True) | has_patterns))
    )
    gap = pl.coalesce("gap", pl.when(is_open).then(pl.lit("redaction may hide it")))
    return claims.join(hiding, on="session_key", how="left", maintain_order="left").with_columns(gap=gap)


def _unsupported(claims: pl.DataFrame, sources: pl.DataFrame) -> pl.DataFrame:
    """The claims that no source holds. Most are spelled as in their source, whose figures then need not be read."""
    found = _mentions(sources.select("session_key", "row", "owner", "text"))
    found = found.group_by("session_key", "owner", *_MENTION).agg(col("row").min())

    def lacking(claims: pl.DataFrame, wanting: pl.DataFrame, offered: pl.DataFrame) -> pl.DataFrame:
        wanting = wanting.select("claim", "reply", "session_key", "until", "key")
        offered = offered.group_by("session_key", "owner", "key").agg(col("row").min())
        supported = wanting.join(offered, on=["session_key", "key"]).filter(WAS_GIVEN)
        return claims.join(supported, on="claim", how="anti", maintain_order="left")

    as_spelled = pl.concat_list("mention", col("mention").str.strip_chars("$€£ "))
    claims = lacking(claims, claims.with_columns(key=as_spelled).explode("key"), found.with_columns(key="mention"))
    offered = _offered(found.join(claims, on="session_key", how="semi"))
    wanted = [(*which, key) for *which, fact in _facts(claims) for key in mentions.wants(fact)]
    wanting = claims.join(pl.DataFrame(wanted, {**_FACT, "key": pl.String}, orient="row"), on=[*_FACT])
    return lacking(claims, wanting, offered).select("reply", "mention", "fact")


def _worked_out(unsupported: pl.DataFrame, replies: pl.DataFrame, sources: pl.DataFrame) -> pl.DataFrame:
    """Those of the unsupported mentions that follow from the sources. Only their sessions are read, each once."""
    doubted = unsupported.filter(col("fact").is_in(["price", "number", "percentage", "date", "time"]))
    last = doubted.group_by("session_key").agg(last=col("until").max())
    told = replies.join(doubted.group_by("reply").agg(doubted="mention"), on="reply", how="left").select(
        "session_key", "reply", "doubted", "text", row="until"
    )
    events = pl.concat([told, sources], how="diagonal").join(last, on="session_key").filter(col("row") <= col("last"))
    events = events.sort("session_key", "row", col("reply").is_null(), "reply").select(
        "session_key", "reply", "doubted", "role", "raw", "text", col("text").str.extract_all(FIGURE).alias("mentions")
    )
    found = []
    for _, rows in itertools.groupby(events.iter_rows(), key=lambda row: row[0]):
        ledger = Ledger()
        for _, reply, doubts, role, raw, text, figures in rows:
            if reply is None:
                ledger.give(role, raw, text, figures)
            else:
                found += [(reply, mention) for mention in ledger.explain(text, figures, set(doubts or ()))]
    return pl.DataFrame(found, {"reply": pl.UInt32, "mention": pl.String}, orient="row")


def _is_claim(fact: Fact) -> bool:
    if fact.kind == "id":
        return len(fact.names[0]) > 4 or fact.names[0].isdigit()  # not MP3 or B2B
    return not fact.is_count


def _mentions(texts: pl.DataFrame, *, apart: bool = False) -> pl.DataFrame:
    """A row for each mention in each `text`. With `apart`, the figures inside an address don't count."""
    # Instructions come again in each session, so each distinct text is searched once.
    text, texts = col("text"), texts.with_columns(same=col("text").hash())
    distinct = texts.select("same", "text").filter(col("same").is_first_distinct())
    addresses = distinct.filter(text.str.contains(MAYBE_ADDRESS))
    figures = text.str.replace_all(ADDRESS, " ") if apart and len(addresses) else text
    links = text.str.extract_all(ADDRESS).list.eval(pl.element().str.strip_chars_end(".,;:!?_"))
    found = [
        distinct.with_columns(mention=figures.str.extract_all(FIGURE), is_address=False),
        addresses.with_columns(mention=links, is_address=True),
    ]
    joined = pl.concat(texts.drop("text").join(part.drop("text"), on="same", maintain_order="left") for part in found)
    return joined.explode("mention").drop_nulls("mention")


def _facts(found: pl.DataFrame) -> Iterator[tuple[str, bool, int, Fact]]:
    for mention, is_address in found.select(*_MENTION).unique().iter_rows():
        for place, fact in enumerate((mentions.address if is_address else mentions.figure)(mention)):
            yield mention, is_address, place, fact


def _offered(found: pl.DataFrame) -> pl.DataFrame:
    """A row for each key that each of some mentions offers."""
    read = [
        (text, is_address, key) for text, is_address, _, fact in _facts(found) for key in mentions.offers(fact, text)
    ]
    return found.join(pl.DataFrame(read, {**_MENTION, "key": pl.String}, orient="row"), on=[*_MENTION])
