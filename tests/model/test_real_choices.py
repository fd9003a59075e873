import re

import pytest

import forerun

LABELS = ["positive", "negative"]
REVIEWS = [
    "The bread was still warm, and the butter was superb.",
    "We waited an hour for a cold omelette.",
    "This lamp has made my desk a pleasure to work at.",
    "The zip broke on the first morning.",
    "A gentle, funny novel that I did not want to end.",
    "The plot makes no sense, and the actors know it.",
    "Our guide knew every bird by its song.",
    "The room smelled of smoke and the tap dripped all night.",
    "It arrived a day early and fits perfectly.",
    "Support closed my ticket without reading it.",
    "The battery lasts all week.",
    "The app logs me out every ten minutes.",
    "Best concert I have been to in years!",
    "Overpriced, loud and dirty.",
    "My daughter has not put it down since her birthday.",
    "Half of the screws were missing.",
    "Not bad at all.",
    "I would not buy it again.",
    "It is a chair. You can sit on it.",
    "The view was lovely, but the food was not.",
    "Slow to start, though the ending is worth it.",
    "I expected to hate it, and I was wrong.",
    "Well, that was two hours of my life.",
    "It works, most of the time.",
    "Cheap, and it shows.",
    "Nothing to complain about.",
    "The colour is different from the photograph.",
    "Three stars.",
    "Oh great, another update that moves every button.",
    "Small portions, huge flavours.",
]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("google/flan-t5-small", marks=pytest.mark.real),
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", marks=pytest.mark.large),
    ],
)
def test_choices_give_the_label_that_score_ranks_first(name):
    prompts = [
        f"Review: {review}\nIs this review positive or negative? Answer in one word." for review in REVIEWS
    ]
    with forerun.load(name, draft="lookup") as model:
        labels = [reply.text for reply in model.generate_many(prompts, choices=LABELS)]
        for prompt, label in zip(prompts, labels, strict=True):
            assert label == max(LABELS, key=lambda it: sum(each.logprob for each in model.score(prompt, it)))
        assert {*labels} == {*LABELS}
        assert re.fullmatch(r"It is \d", model.generate(prompts[0], regex=r"It is \d").text)
