"""Who can reach an app that has no key."""

import gradio as gr
import httpx
import pytest

from tests.helpers import served

BODY = '{"inputs": "a", "max_new_tokens": 1}'


def statuses(url, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return {
        httpx.post(url, content=BODY, headers=headers | {"Content-Type": "text/plain"}).status_code,
        httpx.post(url + "gradio_api/upload", files={"files": ("a.txt", b"a")}, headers=headers).status_code,
        httpx.get(url + "config", headers=headers).status_code,
    }


def test_on_loopback_foreign_hosts_and_origins_are_refused(core):
    with served(core, allowed_hosts="lab.example, *.corp.example") as url:
        for name in ("site.example", "localhost.site.example", "lab.example.site.example"):
            assert statuses(url, origin=f"https://{name}") == statuses(url, host=name) == {403}
        assert statuses(url, origin="null") == statuses(url, host="site.example", x_forwarded_host="localhost") == {403}
        for name in ("localhost:3000", "[::1]:7860", "lab.example", "a.corp.example"):
            assert statuses(url, origin=f"http://{name}", host=name) == {200}
        assert statuses(url, origin="https://proxy.example", x_forwarded_host="proxy.example") == {200}


@pytest.mark.parametrize(("settings", "variable"), [({"public": True}, "OTHER"), ({}, "JUPYTERHUB_SERVICE_PREFIX")])
def test_a_public_app_and_a_hosted_notebook_answer_under_any_name(core, monkeypatch, settings, variable):
    monkeypatch.setenv(variable, "/user/me/")
    with served(core, **settings) as url:
        assert statuses(url, origin="https://hub.example", host="hub.example") == {200}


@pytest.mark.parametrize("share", [False, True])
def test_a_tunnel_is_opened_only_when_asked_for_and_is_public(core, monkeypatch, share):
    launch, asked = gr.Blocks.launch, []

    def without_tunnel(page, **options):
        asked.append(options.get("share"))
        return launch(page, **options | {"share": False})

    monkeypatch.setattr(gr.Blocks, "launch", without_tunnel)
    with served(core, share=share):
        assert asked == [share] and core.settings.is_public == share
