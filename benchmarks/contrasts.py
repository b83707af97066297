"""Which contrasts `steering_sweep` calls a finding for sentiment, on a real model. Only the relevant ones should be."""

import click

import tl_trajectory as tlt

THINGS = "film hotel meal book phone concert course jacket museum flight garden café album laptop play tour".split()
# Each gives one contrast pair for each thing.
IRRELEVANT = [
    ("We talked about the {thing} on {word}.", "Monday", "Tuesday"),
    ("The {thing} was first mentioned in {word}.", "March", "October"),
    ("A note on the {thing} came from {word}.", "Paris", "London"),
    ("The folder for the {thing} is {word}.", "blue", "green"),
    ("The {thing} is listed on page {word}.", "three", "seven"),
    ("The question about the {thing} was asked by {word}.", "Mary", "John"),
    ("The leaflet for the {thing} lies on the {word}.", "left", "right"),
    ("The poster for the {thing} shows a {word}.", "cat", "dog"),
    ("We discussed the {thing} over {word}.", "tea", "coffee"),
    ("The {thing} is described in {word}.", "French", "German"),
]
RELEVANT = [
    ("The {thing} was {word}.", "wonderful", "terrible"),
    ("I really {word} the {thing}.", "loved", "hated"),
    ("The {thing} left me very {word}.", "happy", "angry"),
]
PLACES = ["pizza place", "diner", "new bakery", "cafe", "hotel", "noodle bar", "old inn", "canteen"]
MOODS = {"good": ["good", "great", "wonderful"], "bad": ["bad", "terrible", "awful"]}
COLUMNS = ("best_shift", "best_control_shift", "is_finding")


@click.command()
@click.option("--model", "name", default="distilbert/distilgpt2", show_default=True)
@click.option("--pairs", default=len(THINGS), type=click.IntRange(2, len(THINGS)), show_default=True)
def main(name: str, pairs: int) -> None:
    """Each contrast's direction steers eight openings of reviews, at the default layers."""
    model = tlt.load_model(name)
    visits = [tlt.Prompt(f"My review of the {place}: the food was", MOODS, "good") for place in PLACES]
    texts = tlt.sample_prompts("prose")[:2]
    print(f"| Contrast | Relevant | {' | '.join(COLUMNS)} |\n|---|---|{'---|' * len(COLUMNS)}")
    for contrast in IRRELEVANT + RELEVANT:
        template, *words = contrast
        sets = ([template.format(thing=thing, word=word) for thing in THINGS[:pairs]] for word in words)
        found = tlt.find_direction(model, *sets, progress=False)
        sweep = tlt.steering_sweep(
            model, visits, found, doses=[-3, -1, 1, 3], texts=texts, n_examples=0, progress=False
        )
        cells = " | ".join(f"{float(sweep[column]):.3g}" for column in COLUMNS)
        print(f"| {' against '.join(words)} | {'yes' if contrast in RELEVANT else 'no'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
