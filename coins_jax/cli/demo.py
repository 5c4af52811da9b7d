"""The `demo` command: a Gradio page on loopback.

Users' text goes only into components that show it as text: Gradio's own messages are HTML.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Annotated, Any

import gradio as gr

from coins_jax.api import Model
from coins_jax.cli.commands import open_model
from coins_jax.cli.display import OWN_STORY
from coins_jax.core import configs
from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.workflow import hub, stages
from coins_jax.data.records import RELATIONS
from coins_jax.methods.base import Completion

ALTERNATIVES = 3
READY = "Ready."
# In the browser, so that no story is left in a file on the server.
_DOWNLOAD = """(text) => {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], {type: "application/jsonl"}));
  link.download = "story.jsonl";
  link.click();
}"""


def _in_background[Loaded](load: Callable[[], Loaded]) -> Future[Loaded]:
    """An executor's thread would keep the command from ending on Ctrl-C."""
    future: Future[Loaded] = Future()

    def run() -> None:
        try:
            future.set_result(load())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _reporting(
    status: gr.Textbox, doing: str, work: Callable[..., dict]
) -> Callable[..., Iterator[dict]]:
    """An event's handler that says what it is doing, and then what went wrong, if anything."""

    def handle(*inputs: Any) -> Iterator[dict]:
        yield {status: doing}
        try:
            yield {**work(*inputs), status: READY}
        except (UserError, OSError) as error:
            yield {status: f"That did not work: {str(error).removeprefix('item:1: ')}"}

    return handle


def complete(model: Model, story: Any) -> list[Completion]:
    best = model.complete(story, n_best=ALTERNATIVES if model.method.uses_rules else 1)
    return [best, *best.pop("alternatives", ())]


def rewrite(model: Model, old: Completion, fields: Sequence[str]) -> list[Completion]:
    """Again from the first step that was edited. `fields` are each step's two sets and start."""
    entries: list[dict[str, Any]] = []
    edited = []
    for at, step in enumerate(old["steps"]):
        *sets, start = fields[3 * at : 3 * at + 3]
        typed = {kind: text.splitlines() for kind, text in zip(RELATIONS, sets, strict=True)}
        changed = [kind for kind in RELATIONS if typed[kind] != step[kind]]
        edited += [at] * bool(changed or start)
        given = {kind: typed[kind] for kind in (*changed, *step.get("given", ()))}
        entries.append({"position": step["position"], "start": start, **given})
    if not edited:
        raise UserError("nothing has changed; edit a rule, or give a sentence's first words")
    kept, entries = old["steps"][: edited[0]], entries[edited[0] :]
    missing = [entry["position"] for entry in entries]
    found = complete(model, {"story": old["story"], "missing": missing, "rules": entries})
    for each in found:
        each["steps"] = [*kept, *each["steps"]]
        each["generated"] = [step["sentence"] for step in each["steps"]]
    return found


def _stories(page: gr.Blocks, model: Future[Model], example: str) -> None:
    how = "[MASK] stands for two missing sentences, and [MASK:n] for n."
    story = gr.Textbox(example, label="Story", info=how, lines=3, elem_id="story")
    with gr.Row():
        gap, write = gr.Button("Add a gap"), gr.Button("Write", variant="primary")
    status = gr.Textbox(label="Status", interactive=False, elem_id="status")
    found, chosen = gr.State([]), gr.State(None)
    others = gr.Radio(label="Alternatives", visible=False, elem_id="alternatives")

    def offer(completions: list[Completion]) -> dict:
        names = [(" ".join(each["generated"]), at) for at, each in enumerate(completions)]
        radio = gr.Radio(choices=names, value=0, visible=len(names) > 1)
        return {found: completions, chosen: completions[0], others: radio}

    def on(button: gr.Button, work: Callable[..., list[Completion]], inputs: list[Any]) -> None:
        handler = _reporting(
            status, "Writing...", lambda *given: offer(work(model.result(), *given))
        )
        button.click(handler, inputs, [status, found, chosen, others], concurrency_id="model")

    def wait() -> dict:
        model.result()
        return {}

    loading = "Loading the model. The first time, this can take a few minutes..."
    page.load(_reporting(status, loading, wait), None, [status])
    gap.click(None, story, story, js="(text) => `${text.trim()} [MASK:1] `")
    on(write, complete, [story])
    others.input(lambda completions, at: completions[at], [found, others], chosen)

    @gr.render(inputs=chosen, triggers=[chosen.change])
    def show(completion: Completion) -> None:
        written = {step["position"] for step in completion["steps"]}
        numbered = enumerate(completion["story"], start=1)
        marked: list[Any] = [
            (f"{text} ", "written" if at in written else None) for at, text in numbered
        ]
        gr.HighlightedText(
            marked, label="Completed", show_inline_category=False, elem_id="completed"
        )
        fields = []
        for step in completion["steps"] if model.result().method.uses_rules else ():
            with gr.Group():
                box = functools.partial(gr.Textbox, interactive=True, elem_classes="step")
                box(step["sentence"], label=f"Sentence {step['position']}", interactive=False)
                fields += [box("\n".join(step[kind]), label=kind.title()) for kind in RELATIONS]
                fields.append(box("", label="First words"))
        with gr.Row():
            again = gr.Button("Write again with my edits", visible=bool(fields))
            download = gr.Button("Download")
        on(again, lambda model, *texts: rewrite(model, completion, texts), fields)
        download.click(None, gr.Textbox(files.to_line(completion), visible=False), js=_DOWNLOAD)


def _questions(model: Future[Any]) -> None:
    premise = gr.Textbox("Ann dropped the cup.", label="Premise")
    asks_for = gr.Radio(["effect", "cause"], value="effect", label="Asks for")
    choices = gr.Textbox("It shattered.\nIt filled with tea.", label="Choices, one a line", lines=3)
    button = gr.Button("Answer", variant="primary")
    status = gr.Textbox(label="Status", interactive=False)
    answer = gr.Textbox(
        label="Scores, the best first", interactive=False, lines=3, elem_id="answer"
    )

    def predict(premise: str, asks_for: str, choices: str) -> dict:
        texts = [text for text in choices.splitlines() if text.strip()]
        found = model.result().predict({"premise": premise, "choices": texts, "asks_for": asks_for})
        ranked = sorted(zip(found["scores"], texts, strict=True), reverse=True)
        return {answer: "\n".join(f"{score:.2f}  {text}" for score, text in ranked)}

    handler = _reporting(status, "Choosing...", predict)
    button.click(handler, [premise, asks_for, choices], [status, answer], concurrency_id="model")


def serve(model: str, erec: str | None, port: Any) -> None:
    port = configs.checked(Annotated[int, configs.Range(1, 2**16)], "--port", port)
    example = OWN_STORY[
        stages.read_run_config(folder := hub.locate(model), "coins")["settings"]["task"]
    ]

    def load() -> Model:
        loaded = open_model(folder, None, 0)
        # This compiles what the first story will need.
        complete(loaded, example)
        return loaded

    if erec:
        stages.read_run_config(hub.locate(erec), "erec")
    with gr.Blocks(title="coins-jax", analytics_enabled=False) as page:
        with gr.Tab("Stories"):
            _stories(page, _in_background(load), example)
        if erec:
            import erec_jax

            with gr.Tab("Questions"):
                _questions(_in_background(lambda: erec_jax.load(erec)))
    # Gradio's variables in the environment could otherwise publish the page.
    private = {"server_name": "127.0.0.1", "share": False, "ssr_mode": False, "mcp_server": False}
    try:
        page.launch(
            server_port=port,
            footer_links=[],
            run_history=False,
            quiet=True,
            prevent_thread_lock=True,
            **private,
        )
    except OSError as error:
        raise UserError(f"port {port} is not free; give another --port") from error
    print(f"The demo is at {page.local_url} until you press Ctrl-C.", flush=True)
    page.block_thread()
