"""Search a tree of reasoning steps. Each node is a fork, and a level's nodes generate together.

A step is one sentence, rated by the mean log-probability of the path to its end. A reward model
would take the place of that rating.
"""

from typing import NamedTuple

import kvext as og

DEPTH = 3
N_KEPT = 2  # nodes that go on from each level
N_CHILDREN = 3
LONGEST_STEP = 24  # tokens


class Node(NamedTuple):
    generator: og.Generator
    scores: list[float]  # the log-probability of each token since the prompt

    @property
    def rating(self) -> float:
        return sum(self.scores) / len(self.scores)


def ends_step(generator: og.Generator) -> bool:
    return generator.is_done() or "." in tokenizer.decode(generator.get_next_tokens())


def children_of(nodes: list[Node], opening: str) -> list[Node]:
    parents = [node for node in nodes for _ in range(N_CHILDREN)]
    forks = [parent.generator.fork() for parent in parents]  # Each has its own random stream.
    model.append_tokens(forks, [tokenizer.encode(opening)] * len(forks))
    writing = forks
    for _ in range(LONGEST_STEP):
        model.generate_next_tokens(writing)
        writing = [fork for fork in writing if not ends_step(fork)]
    children = []
    for (parent, scores), fork in zip(parents, forks, strict=True):
        step = fork.get_sequence(0)[parent.token_count() :]
        children.append(Node(fork, scores + parent.score(step).tolist()))
    return children


model = og.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer = og.Tokenizer(model)
prompt = tokenizer.encode_chat("Why does a puddle dry up on a sunny day? Think step by step.")
params = og.GeneratorParams(model)
params.set_search_options(do_sample=True, temperature=0.7, random_seed=0)
root = og.Generator(model, params)
root.append_tokens(prompt)

level = [Node(root, [])]
for depth in range(1, DEPTH + 1):
    children = children_of(level, f"\nStep {depth}:")
    n_tokens = sum(child.generator.token_count() for child in children)
    megabytes = model.cache_stats().used_bytes / 1e6
    print(f"level {depth}: {len(children)} nodes hold {n_tokens} tokens in {megabytes:.1f} MB")
    # The pages of the other nodes are freed along with their generators.
    level = children = sorted(children, key=lambda node: -node.rating)[:N_KEPT]

best = level[0]
path = best.generator.get_sequence(0)[len(prompt) :]
print(f"{tokenizer.decode(path)}\n\nrating {best.rating:.2f}")
print("one pass over the path agrees:", abs(root.score(path).mean() - best.rating) < 0.01)
