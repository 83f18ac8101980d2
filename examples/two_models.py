"""Two models under one set of knobs: a planner picks a subject, and a writer describes it.

python examples/two_models.py [PLANNER_MODEL [WRITER_MODEL]]
"""

import argparse

from trimtab import Knobs, load

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A plain knob is for every stage. `<stage>_<knob>` wins over it within that stage.
KNOBS = Knobs(
    seed=7,
    temperature=0.7,
    min_p=0.05,
    max_tokens=24,
    planner_temperature=1.2,
    planner_choice=["oak", "pine", "willow"],
    writer_stop=".",
    writer_include_stop=True,
)


def describe_a_tree(planner, writer, knobs):
    tree = planner.chat([{"role": "user", "content": "Name a tree."}], knobs.for_stage("planner")).text
    opening = f"The {tree} is a tree that"
    return opening + writer.complete(opening, knobs.for_stage("writer")).text


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("planner", nargs="?", default=SMALL, help="a chat model")
    parser.add_argument("writer", nargs="?", default=SMALL, help="any model")
    names = parser.parse_args()
    options = {"slots": 1, "context": 256, "threads": 1}
    with load(names.planner, **options) as planner, load(names.writer, **options) as writer:
        print(describe_a_tree(planner, writer, KNOBS))


if __name__ == "__main__":
    main()
