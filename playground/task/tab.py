"""The Task tab: a recipe's fields, one button, and the answer with its confidence."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

import gradio as gr
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool

from evals.types import digest
from handler_core.core import Core
from handler_core.errors import HandlerError, RequestError
from handler_core.profiles import Demo, Profile
from handler_core.prompts.fields import as_text, fields_in
from playground.eval.run_store import Visitor
from playground.task.answers import Answer, answer
from playground.transcript.display import percent, token_runs
from playground.widgets import Values, asset, notice, on, packed, render, stored, unpacked, view

_ONLY_FIELD = "input"  # of a recipe without a template


class TaskTab:
    title = "Task"

    def __init__(self, core: Core, visitor: Visitor) -> None:
        self._core, self._visitor = core, visitor
        own = self._profile_in("")
        with gr.Tab(self.title, id=self.title, elem_id="task", render_children=True):
            self._chosen = stored({})  # the profile of a run's set, in the place of the app's own
            self._index = stored([])  # the run and the digest of that set's index, which is too large for a browser
            self._form = gr.HTML(
                _form(own, {}),
                html_template='<div class="task-fields"></div>',
                js_on_load=asset("task.js"),
                apply_default_css=False,
            )
            with gr.Row(elem_classes="buttons"):
                button, stop = gr.Button("Answer", variant="primary", size="md"), gr.Button("Stop", size="md")
            self._answer, self._about = view(elem_id="answer"), view(self._about_html(own, is_own=True))
        self.inputs = [self._chosen, self._index, self._form, visitor.key]
        self.outputs = [self._chosen, self._index, self._form, self._answer]
        answering = on(
            [button.click, self._form.submit], self._respond, self.inputs, [self._answer], trigger_mode="once"
        )
        stop.click(None, cancels=answering, api_visibility="private")
        on(self._about.select, lambda values: self.loaded({}, values), self.inputs, self.outputs)

    @property
    def kept_fields(self) -> dict[str, Any]:
        """Return the fields to keep across a reload. Under another profile, the tab starts afresh."""
        app = digest(self._core.profile.model_dump(mode="json"))
        return {f"{app} task": self._chosen, f"{app} task index": self._index, f"{app} task fields": self._form}

    def draw_after(self, restored: Any) -> None:
        def draw(values: Values) -> Values:
            profile = self._profile_in(values[self._chosen])
            return {self._about: self._about_html(profile, is_own=profile is self._core.profile)}

        on([restored, self._chosen.change], draw, [self._chosen], [self._about], trigger_mode="always_last")

    def loaded(self, profile: dict[str, Any], values: Values, index: Sequence[str] = ()) -> Values:
        """Show the form of this profile, or of the app's own if it is empty. A field that both have keeps its text."""
        chosen = packed(profile)
        return {
            self._chosen: chosen,
            self._index: packed(index),
            self._form: _form(self._profile_in(chosen), self._texts(values)),
            self._answer: "",
        }

    def _profile_in(self, chosen: object) -> Profile | None:
        own = self._core.profile
        try:
            if fields := unpacked(chosen, {}):
                return Profile.model_validate(fields)
        except ValidationError:  # another release has stored it
            return None
        return own if own.demo or own.has_recipe else None

    def _texts(self, values: Values) -> dict[str, str]:
        fields = [field for field in unpacked(values[self._form], []) if isinstance(field, dict)]
        return {str(field.get("name")): str(field.get("text", "")) for field in fields}

    def _about_html(self, profile: Profile | None, *, is_own: bool) -> str:
        can_go_back = not is_own and self._profile_in("") is not None
        return render("task_about.html", profile=profile, can_go_back=can_go_back)

    async def _respond(self, values: Values) -> AsyncIterator[Values]:
        try:
            profile, texts = self._profile_in(values[self._chosen]), self._texts(values)
            if not (profile and any(map(str.strip, texts.values()))):
                raise RequestError("Type an input first.")
            yield {self._answer: render("task_answer.html", answer=None)}
            inputs = texts if len(texts) > 1 else texts.popitem()[1]
            profile = await run_in_threadpool(self._with_index, profile, values)
            async with aclosing(answer(self._core, profile, inputs)) as answers:
                async for so_far in answers:
                    yield {self._answer: await run_in_threadpool(self._answer_html, so_far)}
        except HandlerError as error:
            yield {self._answer: notice(error)}

    def _with_index(self, profile: Profile, values: Values) -> Profile:
        """Give the recipe of a run's set the index of training rows that it answers or picks its examples from."""
        if len(source := unpacked(values[self._index], [])) != 2:
            return profile
        sets = self._visitor.store(values).run(source[0]).sets
        if not (index := next((each.index for each in sets if each.index_digest == source[1]), None)):
            raise RequestError("The run has changed. Press “Use in the playground” again.")
        return profile.model_copy(update={"recipe": profile.recipe.model_copy(update={"index": index})})

    def _answer_html(self, shown: Answer) -> str:
        runs = token_runs(self._core, shown.reply.request.prompt_ids) if shown.reply and shown.finish_reason else []
        return render("task_answer.html", answer=shown, runs=runs, percent=percent, as_text=as_text)


def _form(profile: Profile | None, texts: dict[str, str]) -> str:
    if not profile:
        return packed([])
    names, shapes = fields_in(profile.recipe.template or "") or [_ONLY_FIELD], (profile.demo or Demo()).shapes
    return packed([{"name": name, "text": texts.get(name, ""), "placeholder": shapes.get(name, "")} for name in names])
