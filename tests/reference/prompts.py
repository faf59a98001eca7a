"""The prompts of the real model's references."""

from reference.tiny_models import random_words

SHIPS = ("Heron", "Marigold", "North Star", "Tern", "Good Intent", "Lapwing", "Silver Dawn")
PORTS = ("Bergen", "Lisbon", "Riga", "Cork", "Antwerp", "Genoa", "Tallinn", "Bilbao")
CARGOES = ("barley", "salt", "oak planks", "wool", "copper wire", "dried cod", "roof tiles", "olive oil", "paper")
WEATHER = ("Fog lay on the water until noon", "A gale blew from the west", "The sea was calm", "It rained all day")


def _harbour_log(days: int) -> str:
    """Ends on a fact from its first line, so the continuation depends on the whole context being right."""
    lines = ["Harbour log. The keeper of the lighthouse is called Ingrid Solberg, and she was born in Narvik."]
    for day in range(1, days + 1):
        ship, port, cargo, weather, tons = random_words(f"day {day}", 5).tolist()
        lines.append(
            f"Day {day}. {WEATHER[weather % len(WEATHER)]}. The {SHIPS[ship % len(SHIPS)]} came in from "
            f"{PORTS[port % len(PORTS)]} with {10 + tons % 90} tons of {CARGOES[cargo % len(CARGOES)]}."
        )
    return "\n".join([*lines, "The keeper of the lighthouse is called"])


SMOLLM2_PROMPTS = {"short": "The three primary colours of light are red,", "long": _harbour_log(50)}
