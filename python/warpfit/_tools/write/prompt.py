"""Words what the language model is asked."""

from importlib import resources

from warpfit._tools.write.journal import Round
from warpfit._tools.write.task import Task

Message = dict[str, str]

_MOST_FEEDBACK = 3000


def messages(task: Task, device: str, best: Round | None, last: Round | None) -> list[Message]:
    """Returns a conversation that holds the best round and the last, and so does not grow."""
    guide = resources.files(__package__).joinpath("guide.md").read_text(encoding="utf-8")
    sizes = " ".join(f"{name}={size}" for name, size in task.sizes.items())
    request = (
        f"Write a template that computes this function:\n\n```python\n{task.reference}```\n\n"
        f"Its arguments are:\n\n```cuda\n{task.declaration}```\n\n"
        f"It is timed on {device}{f', at {sizes}' if sizes else ''}."
    )
    conversation = [{"role": "system", "content": guide}, {"role": "user", "content": request}]
    for each in filter(None, [best] if best is last else [best, last]):
        ask = "Make it faster." if each.seconds else "Mend that, and give the whole template again."
        feedback = "\n".join(filter(None, (each.outcome[:_MOST_FEEDBACK], each.profile, ask)))
        conversation += [
            {"role": "assistant", "content": each.reply or "(nothing)"},
            {"role": "user", "content": feedback},
        ]
    return conversation
