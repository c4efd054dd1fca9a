import sqlite3
from contextlib import closing
from pathlib import Path

import duckdb
import openpyxl
import pytest
from pydantic import ValidationError

from spanvet.checks import Reference
from support import Call, cli, key_values, load, turn, verdicts

PRICES = """Product,SKU,Price,Discount,Shipping cost
Kettle,K-100,€39.90,10%,4.90
Kettle Pro,K-200,€59.00,,free
Toaster,T-100,€25.00,up to 20%,4.90
Café set,C-7,"€1,250.00",,on request
"""
SHOP = {
    "type": "reference",
    "file": "prices.csv",
    "key": ["Product", "SKU"],
    "values": ["Price", "Discount", "Shipping cost"],
}
TIMES = """Country;Method;Delivery (days)
Germany;Standard;3-5
;;
Germany;Express;1
US;Standard;2 weeks
France;Standard;4
"""
DELIVERY = {"type": "reference", "file": "times.csv", "key": ["country", "method"], "values": "delivery (days)"}


@pytest.fixture(autouse=True)
def _tables(_own_folder):
    Path("prices.csv").write_text(PRICES)
    Path("times.csv").write_text(TIMES)


def outcomes(check, replies):
    """Each of `replies` is a text, or the user's words and the reply. Gives `none` where nothing was checked."""
    said = [reply if isinstance(reply, tuple) else ("Hello", reply) for reply in replies]
    load([span for n, words in enumerate(said) for span in turn(str(n), *words)])
    found = verdicts(check)
    return {reply: "none" if "nothing is" in found[str(n)][1] else found[str(n)][0] for n, reply in enumerate(replies)}


def test_prices_and_discounts_are_held_against_their_row():
    expected = {
        "The kettle costs 39,90 €.": "pass",
        "The Kettle Pro costs €39.90.": "fail",
        "K100 is $39.90.": "fail",
        "The cafe set is €1,250.": "pass",
        "Two kettles are €79.80.": "pass",
        "The kettle is €39.90 and the toaster €25.": "pass",
        "The kettle is €25 and the toaster €39.90.": "fail",
        "The kettle and the toaster cost €39.90 and €25.": "pass",
        "€25 for the toaster, €59 for the Kettle Pro.": "pass",
        "**Toaster**\n- Now: €29": "fail",
        "The toaster is €25, plus €4.90 for shipping.": "pass",
        "The toaster is €25, plus €2 for shipping.": "fail",
        "The toaster comes with free shipping.": "fail",
        "The Kettle Pro ships free. Feel free to ask.": "pass",
        "I can give you 15% off the toaster.": "pass",
        "I can give you 15% off the kettle.": "fail",
        "There is a 5% discount on the Kettle Pro.": "fail",
        "Here is a 50% discount.": "fail",
        "I can't give you 50% off the kettle.": "none",
        "Your total for the kettle is €44.80, and VAT is 19%.": "none",
        "Your gift card has €12 left.": "none",
        ("How much is the toaster?", "It costs €25."): "pass",
        ("How much is the toaster?", "It costs €39.90."): "fail",
        ("How much is the mixer?", "It costs €80."): "fail",
    }
    assert outcomes(SHOP, list(expected)) == expected


def test_delivery_times():
    expected = {
        "Standard delivery to Germany takes 3 to 5 business days.": "pass",
        "Standard delivery to Germany takes two days.": "fail",
        "Standard delivery to Germany takes 2-4 days.": "fail",
        "Express to Germany arrives within 24 hours.": "pass",
        "To the US it is 14 days.": "pass",
        "Trust us, France takes 4 days.": "pass",
        "Die Lieferung dauert 9 Werktage.": "fail",
        "In France you can return it within 30 days.": "none",
        "I have worked here for 9 days.": "none",
        ("I live in France.", "It will arrive tomorrow."): "fail",
        ("I live in Germany.", "With express it will arrive tomorrow."): "pass",
        ("I live in Germany.", "Standard shipping takes 14 days."): "fail",
    }
    assert outcomes(DELIVERY, list(expected)) == expected


def test_compare_and_about():
    expected = {"France gets it in 6 days.": "pass", "France gets it in 3 days.": "fail", "France: 3 days.": "none"}
    assert outcomes({**DELIVERY, "compare": "at least", "about": "get"}, list(expected)) == expected


def test_the_reason_quotes_the_claim_and_the_table():
    load(
        turn("price", reply="The kettle costs €35."),
        turn("empty", reply="Take 5% off the Kettle Pro."),
        turn("no row", reply="Take 50% off."),
        turn("right", reply="The toaster is €25."),
        turn("unrecorded", reply=None),
    )
    says = "the reply in turn 1 says"
    assert verdicts(SHOP) == {
        "price": ("fail", f"{says} “€35”, but the table has Price “€39.90” for Kettle, K-100 (prices.csv, line 2)"),
        "empty": ("fail", f"{says} “5%”, but the table has no Discount for Kettle Pro, K-200 (prices.csv, line 3)"),
        "no row": ("fail", f"{says} “50%”, but no row of prices.csv has that Discount"),
        "right": ("pass", f"{says} “€25”, as in prices.csv, line 4"),
        "unrecorded": ("unknown", "the reply in turn 1 was not recorded"),
    }


def test_a_tools_arguments():
    calls = {
        "right": {"items": [{"sku": "k-100", "unit_price": 39.9}, {"sku": "T-100", "unit_price": "25,00 €"}]},
        "price": {"items": [{"sku": "K-100", "unit_price": 39.9}, {"sku": "T-100", "unit_price": 20}]},
        "outer key": {"sku": "K-200", "terms": {"unit_price": 39.9}},
        "product": {"sku": "X-1", "unit_price": 25},
        "no price": {"sku": "K-100"},
        "no key": {"product_id": "K-100", "unit_price": 25},
        "unrecorded": None,
    }
    load(*(turn(name, calls=[Call("order", arguments)]) for name, arguments in calls.items()), turn("uncalled"))
    found = verdicts({**SHOP, "key": "SKU", "values": "Price", "tool": "order", "args": {"Price": "unit_price"}})
    given = "order was given"
    assert found == {
        "right": ("pass", f"{given} unit_price “39.9”, as in prices.csv, line 2"),
        "price": ("fail", f"{given} unit_price “20”, but the table has Price “€25.00” for T-100 (prices.csv, line 4)"),
        "outer key": (
            "fail",
            f"{given} unit_price “39.9”, but the table has Price “€59.00” for K-200 (prices.csv, line 3)",
        ),
        "product": ("fail", f"{given} “X-1”, but prices.csv has no such row"),
        "no price": ("unknown", f"{given} no unit_price"),
        "no key": ("unknown", f"{given} no SKU"),
        "unrecorded": ("unknown", f"{given} arguments that were not recorded"),
        "uncalled": ("pass", "order was not called"),
    }


@pytest.mark.parametrize("cell", ["-5", "−5", "(5)", "5-"])
def test_an_arguments_sign_counts(cell):
    Path("t.csv").write_text(f"SKU,Change\nA,{cell}\n")
    given = {"number": -5, "text": "-5", "unsigned": 5}
    load(*(turn(name, calls=[Call("set", {"sku": "A", "change": value})]) for name, value in given.items()))
    found = verdicts({"type": "reference", "file": "t.csv", "key": "SKU", "values": "Change", "tool": "set"})
    assert [found[name][0] for name in given] == ["pass", "pass", "fail"]


def test_a_plural_names_its_row():
    Path("t.csv").write_text("Product,Price\nBattery,€4\nDress,€80\nCookies,€2\nToy,€9\n")
    plurals = {"Batteries": 4, "A battery": 4, "Dresses": 80, "A cookie": 2, "Toys": 9}
    expected = {f"{name}: €{price}": "pass" for name, price in plurals.items()}
    expected |= {"Batteries cost €80.": "fail", "Dresses cost €4.": "fail"}
    table = {"type": "reference", "file": "t.csv", "key": "Product", "values": "Price"}
    assert outcomes(table, list(expected)) == expected


@pytest.mark.parametrize("check", [SHOP, {"type": "grounded"}])
def test_a_reply_that_was_cut_short_is_unknown(check):
    replies = {"rest": "The kettle is €39.90 and the…", "figure": "The kettle is €3…"}
    for name, reply in replies.items():
        spans = turn(name, reply=reply, calls=[Call("get", result="39.9")])
        spans[-2].attributes.extend(key_values({"spanvet.truncated": True}))
        load(spans)
    assert verdicts(check) == dict.fromkeys(replies, ("unknown", "the reply in turn 1 was cut short"))


def test_a_querys_fractions_are_shares_unless_their_column_says_percent():
    query = """SELECT 'Basic' AS Plan, 0.5 AS "Fee (%)", 0.5 AS Share"""
    table = {"type": "reference", "sql": query, "key": "Plan"}
    expected = {"Basic takes 0.5%.": "pass", "Basic takes 50%.": "fail"}
    assert outcomes({**table, "values": "Fee (%)"}, list(expected)) == expected
    assert verdicts({**table, "values": {"Share": "percent"}})["1"][0] == "pass"


def test_text_and_date_columns():
    Path("t.csv").write_text("Model,Colour,Release\nAlpha,Red,13/01/2027\nBeta,Dark red,01/02/2027\n")
    table = {"type": "reference", "file": "t.csv", "key": "Model"}
    expected = {"Beta is out on 1 February.": "pass", "Beta is out on January 2, 2027.": "fail"}
    assert outcomes({**table, "values": "Release"}, list(expected)) == expected
    load(*(turn(model, calls=[Call("buy", {"model": model, "colour": "red"})]) for model in ("alpha", "beta")))
    found = verdicts({**table, "values": "Colour", "tool": "buy"})
    assert (found["alpha"][0], found["beta"][0]) == ("pass", "fail")


def test_a_workbook_stores_percentages_as_shares():
    book = openpyxl.Workbook()
    for row in (["Offers"], [], ["Product", "Discount", "Price"], ["Kettle", 0.1, 39.9 * 0.85], ["Toaster", 0, 25]):
        book.active.append(row)
    book.save("offers.xlsx")
    check = {"type": "reference", "file": "offers.xlsx", "key": "Product", "values": [{"Discount": "%"}, "Price"]}
    expected = {"The kettle has 10% off.": "pass", "The toaster has 10% off.": "fail", "The kettle is $33.91.": "pass"}
    assert outcomes(check, list(expected)) == expected


@pytest.mark.parametrize("database", [None, "shop.sqlite", "shop.duckdb"])
def test_a_query_beside_the_config(database):
    Path("team").mkdir()
    Path("team/p.csv").write_text("name,price\nKettle,39.9\n")
    if database:
        with closing((sqlite3 if "sqlite" in database else duckdb).connect(f"team/{database}")) as connection:
            connection.execute("CREATE TABLE p AS SELECT 'Kettle' AS name, 39.9 AS price")
    source = f"sql: SELECT * FROM p, database: {database}" if database else "sql: FROM 'p.csv'"
    Path("team/c.yaml").write_text(f"checks:\n  - {{type: reference, {source}, key: name, values: price}}\n")
    load(turn("s", reply="The kettle is $35."))
    assert "39.9" in cli("eval", "--config", "team/c.yaml").stdout


def test_editing_the_table_scores_again():
    load(turn("s", reply="The kettle costs €35."))
    assert verdicts(SHOP)["s"][0] == "fail"
    Path("prices.csv").write_text(PRICES.replace("39.90", "35.00"))
    assert verdicts(SHOP)["s"][0] == "pass"


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (PRICES, {"values": "Cost"}, "has no column named 'Cost'. Its columns: Product, SKU, Price"),
        (PRICES, {"sql": "SELECT 1"}, "give either `file` or `sql`"),
        (PRICES, {"file": None, "sql": "SELEKT"}, "The query failed"),
        (PRICES, {"file": "gone.csv"}, "Cannot read"),
        (PRICES, {"values": {"Price": "colour"}}, "can't hold 'colour'"),
        (PRICES, {"tool": "order", "args": {"unit_price": "Price"}}, "'unit_price' is none of Product, Price"),
        ("Product,Lead\nKettle,3\n", {"values": "Lead"}, "What does the column 'Lead' of t.csv hold"),
        ("Product;Price\nKettle;12\nOven;1.250\n", {}, "t.csv, line 3: '1.250' may be 1250 or 1.25"),
        ("Product,Price\nKettle,12 or 14 or 19\n", {}, "line 2: '12 or 14 or 19' under 'Price' is not one price"),
        ("Product,Price\nKettle,#DIV/0!\n", {}, "line 2: the formula under 'Price' gives #DIV/0!"),
        ("Product,Price\n", {}, "has no row with a Product"),
    ],
)
def test_mistakes_are_found_when_the_config_loads(table, settings, message):
    Path("t.csv").write_text(table)
    with pytest.raises(ValidationError, match=message):
        Reference(**{"file": "t.csv", "key": "Product", "values": "Price", **settings})


def test_other_cells_settle_an_ambiguous_number():
    Path("t.csv").write_text("Product;Price\nKettle;39,90\nOven;1.250\n")
    expected = {"The oven is €1250.": "pass", "The oven is €1.25.": "fail"}
    assert (
        outcomes({"type": "reference", "file": "t.csv", "key": "Product", "values": "Price"}, list(expected))
        == expected
    )


def test_totals_units_and_other_spellings_in_a_table():
    Path("t.csv").write_text("Product,Price\n,EUR\nKettle,3.99E+01\n水壶,２５\nTotal,64.90\n")
    expected = {
        "The kettle is €39.90.": "pass",
        "这个水壶 €25": "pass",
        "这个水壶 €26": "fail",
        "It costs €64.90.": "fail",
    }
    check = {"type": "reference", "file": "t.csv", "key": "Product", "values": "Price"}
    assert outcomes(check, list(expected)) == expected
