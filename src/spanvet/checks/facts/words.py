"""The words around figures, in English, German, French, Spanish, Italian, Portuguese and Dutch. All in lower case."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def _meanings(spellings: Mapping[T, str]) -> dict[str, T]:
    return {word.replace("_", " "): meaning for meaning, words in spellings.items() for word in words.split()}


def either(words: Iterable[str]) -> str:
    """A pattern for any of `words` in any letter case, which Python and Polars read alike."""
    escaped = (re.sub(r"([$.+*?()|^\[\]{}\\])", r"\\\1", word) for word in sorted(words, key=lambda w: (-len(w), w)))
    return f"(?i:{'|'.join(escaped)})"


MONTHS = _meanings(
    {
        1: "january jan januar jänner janvier janv enero gennaio janeiro januari",
        2: "february feb februar février févr febrero febbraio fevereiro februari",
        3: "march mar märz mär mars marzo março maart",
        4: "april apr avril abril aprile",
        5: "may mai mayo maggio maio mei",
        6: "june jun juni juin junio giugno junho",
        7: "july jul juli juillet juil julio luglio julho",
        8: "august aug août agosto augustus",
        9: "september sep sept septembre septiembre settembre setembro",
        10: "october oct oktober okt octobre octubre ottobre outubro",
        11: "november nov novembre noviembre novembro",
        12: "december dec dezember dez décembre déc diciembre dicembre dezembro",
    }
)
# Currencies that share a sign count as one, since the sign doesn't say which is meant.
CURRENCIES = _meanings(
    {
        "$": "$ us$ r$ usd cad aud nzd mxn brl sgd hkd dollar dollars dólar dólares dollari bucks reais pesos",
        "€": "€ eur euro euros",
        "£": "£ gbp",
        "¥": "¥ ￥ 円 元 jpy cny rmb yen yuan",
        "₹": "₹ inr rupees",
        "₩": "₩ krw",
        "chf": "chf franken francs",
        "kr": "kr sek nok dkk",
        "zł": "zł pln",
    }
)
PERCENT = ["%", "percent", "per cent", "prozent", "pour cent", "por ciento", "per cento", "por cento", "procent"]
SCALES = _meanings(
    {
        1e3: "k thousand tausend",
        1e6: "million millions millionen mio millones milioni milhões miljoen",
        1e9: "billion bn milliarden mrd milliards miliardi miljard",
    }
)
LETTER_SCALES = {"m": 1e6, "mn": 1e6, "b": 1e9}  # these may mean other things, so only in some places
HOUR, DAY = 3600.0, 86400.0
# What each unit measures, and its size. A business day counts as a day.
UNITS = _meanings(
    {
        ("time", 1.0): "second seconds sec secs sekunden secondes segundos",
        ("time", 60.0): "minute minutes min mins minuten minuto minutos minuti",
        ("time", HOUR): "hour hours hr hrs h stunde stunden std heure heures hora horas ora ore uren",
        ("time", DAY): "day days business_day business_days working_day working_days calendar_days workdays tag tage "
        "tagen werktag werktage werktagen arbeitstage arbeitstagen jour jours día días dia dias giorno giorni dag "
        "dagen werkdag werkdagen",
        ("time", 7 * DAY): "week weeks woche wochen semaine semaines semana semanas settimana settimane weken",
        ("months", 1.0): "month months monat monate monaten mois mes meses mese mesi maand maanden",
        ("months", 12.0): "year years jahr jahre jahren ans año años anno anni ano anos jaar",
        ("mass", 1.0): "g gram grams gramm",
        ("mass", 1e3): "kg kilo kilos kilogram kilograms",
        ("lb", 1.0): "lb lbs",
        ("length", 1.0): "mm",
        ("length", 10.0): "cm",
        ("length", 1e3): "meter meters metre metres",
        ("length", 1e6): "km kilometers kilometres",
        ("miles", 1.0): "mile miles",
        ("mb", 1.0): "mb",
        ("gb", 1.0): "gb",
        ("tb", 1.0): "tb",
    }
)
NUMBER_WORDS = _meanings(
    {
        1: "one eins uno",
        2: "two both twice zwei beide deux dos dois duas twee",
        3: "three drei trois tres tre três drie",
        4: "four vier quatre cuatro quattro quatro",
        5: "five fünf cinq cinco cinque vijf",
        6: "six sechs seis zes",
        7: "seven sieben siete sette sete zeven",
        8: "eight acht huit ocho oito",
        9: "nine neun nueve nove negen",
        10: "ten zehn dix diez dieci",
        11: "eleven",
        12: "twelve dozen zwölf douze doce",
        13: "thirteen",
        14: "fourteen vierzehn quatorze catorce",
        15: "fifteen fünfzehn quinze quince",
        16: "sixteen",
        17: "seventeen",
        18: "eighteen",
        19: "nineteen",
        20: "twenty zwanzig vingt veinte venti",
        30: "thirty dreißig trente treinta trenta",
        40: "forty vierzig quarante cuarenta",
        50: "fifty fünfzig cinquante cincuenta",
        60: "sixty sechzig soixante sesenta",
        70: "seventy",
        80: "eighty",
        90: "ninety neunzig",
        100: "hundred hundert",
        1000: "thousand tausend mille",
    }
)
# Words that move a date by some days.
SHIFTS = _meanings(
    {
        1: "tomorrow next_day following_day day_after day_later overnight morgen demain lendemain mañana domani amanhã",
        2: "day_after_tomorrow übermorgen après-demain",
        7: "next_week week_later nächste_woche semaine_prochaine",
        -1: "yesterday day_before previous_day day_earlier gestern hier ayer ieri ontem gisteren",
    }
)
WEEKDAYS = [
    names.split()
    for names in (
        "monday montag lundi lunes lunedì maandag",
        "tuesday dienstag mardi martes martedì dinsdag",
        "wednesday mittwoch mercredi miércoles mercoledì woensdag",
        "thursday donnerstag jeudi jueves giovedì donderdag",
        "friday freitag vendredi viernes venerdì vrijdag",
        "saturday samstag samedi sábado sabato zaterdag",
        "sunday sonntag dimanche domingo domenica zondag",
    )
]
ROUGHLY = ["about", "around", "approximately", "approx.", "roughly", "nearly", "almost", "over", "under", "~", "≈"]
ROUGHLY += ["etwa", "rund", "ca.", "circa", "knapp", "environ", "unos", "aproximadamente", "cerca de", "ongeveer"]
# What a figure can be about. A word counts if it begins with one of these, or, with a final dot, is one.
TOPICS = {
    "price": "price pricing cost fee. fees. charge preis kost gebühr prix coût tarif precio cuesta prezz preç prijs",
    "delivery": "deliver ship arriv dispatch postage transit liefer versand zustell livr expédi entreg envío conseg "
    "spedi lever bezorg verzend",
    "discount": "discount off. rebate voucher coupon save. saving rabatt nachlass gutschein remise réduction "
    "descuento sconto desconto korting",
    "return": "return refund exchange cancel rückg erstatt retour rembours devol reembols rimbors",
    "warranty": "warrant garantie garantía garanzia",
    "tax": "tax. taxes. vat. mwst steuer tva. iva. btw.",
    "total": "total subtotal altogether balance budget gesamt insgesamt summe totaal",
}
FREE = ["free", "kostenlos", "kostenlose", "kostenloser", "kostenfrei", "gratis", "gratuit", "gratuite", "gratuito"]
NEGATIONS = [
    "not",
    "cannot",
    "unable",
    "never",
    "instead",
    "nicht",
    "kein",
    "keine",
    "keinen",
    "statt",
    "pas",
    "non",
    "não",
    "niet",
    "geen",
]
JOINS = [
    "and",
    "but",
    "plus",
    "with",
    "including",
    "incl.",
    "while",
    "whereas",
    "und",
    "aber",
    "mit",
    "inkl.",
    "zzgl.",
    "et",
    "mais",
    "avec",
    "y",
    "pero",
    "con",
]
RANGE = ["to", "and", "or", "bis", "à", "a", "et", "y", "tot"]
