"""The page that holds the tabs, and its server, which answers only this machine's browser."""

from collections.abc import Sequence
from contextlib import nullcontext

import gradio as gr
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from sprout_hf.errors import SproutError
from sprout_hf.tasks.pages.chat import CLICKS_SCRIPT, ChatTab
from sprout_hf.tasks.pages.conversation import Contender
from sprout_hf.tasks.pages.files import Corrections, Votes
from sprout_hf.tasks.pages.forms import PromptForm
from sprout_hf.tasks.pages.ranking import ReviewRow
from sprout_hf.tasks.pages.review import KEYS_SCRIPT, ReviewTab

_GREEN, _DARK_GREEN = "#15803d", "#166534"  # white text on either has a contrast above 4.5:1
_CSS = """
.answer, .turn, .opinions p { white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.5; }
.answer, .turn { padding: .6rem .8rem; border-radius: var(--radius-lg); border: 1px solid var(--border-color-primary); }
.answer { min-height: 3rem; max-height: 45vh; overflow-y: auto; }
.answer.winner { border: 2px solid var(--color-accent); }
#save { scroll-margin-bottom: 4rem; }
#review-row .turn.user { max-height: 40vh; overflow-y: auto; }
.answer mark { color: inherit; border-radius: .2rem; }
.turns { max-height: 30vh; overflow-y: auto; display: flex; flex-direction: column-reverse; }
.turn { margin-top: .4rem; }
.turn.user { background: #8882; }
.opinions { display: flex; flex-wrap: wrap; gap: .5rem 2.5rem; margin-top: .8rem; }
.opinions p { margin: 0; font-weight: 600; }
.author { overflow-wrap: anywhere; }
.notice { position: fixed; inset: auto 0 0; z-index: 1000; margin: 0 !important; padding: .6rem 1rem;
          text-align: center; overflow-wrap: anywhere; color: white !important; background: #374151;
          pointer-events: none; }
#review-early { inset: 0 0 auto; min-height: 3.75rem; align-content: center; background: #92400e; }
#review-buttons[aria-busy="true"] { opacity: .6; }
.turn.decision { margin-top: .8rem; border: 2px solid var(--color-accent); }
.html-container { padding: 0 !important; }
.gradio-container { padding-bottom: 3rem !important; }
.dark button.selected { color: #4ade80; }
"""


class _SameOriginOnly:
    """Middleware that rejects cross-site requests, and the file uploads that every Gradio app would accept."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            origin = f"http://{headers.get('host')}"
            is_followed_link = scope.get("method") == "GET" and headers.get("sec-fetch-dest") == "document"
            is_marked_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
            is_foreign = headers.get("origin", origin) != origin or (is_marked_foreign and not is_followed_link)
            is_upload = "upload" in scope["path"].split("/") or "multipart" in headers.get("content-type", "").lower()
            if is_foreign or is_upload:
                response = PlainTextResponse("This server answers its own page alone, and takes no files.", 403)
                await response(scope, receive, send)
                return
        await self.app(scope, receive, send)


class Page:
    """The playground. With `rows`, it opens on a tab that reviews them with the first model."""

    def __init__(
        self,
        contenders: Sequence[Contender],
        votes: Votes,
        corrections: Corrections,
        system: str = "",
        rows: Sequence[ReviewRow] = (),
        form: PromptForm | None = None,
    ) -> None:
        self._css = _CSS + (form.css if form else "")
        for contender in contenders:
            contender.model.require_chat()
        with gr.Blocks(title="Sprout playground", analytics_enabled=False) as self.blocks:
            gr.HTML("<h1>Sprout playground</h1>", padding=False)
            if rows:
                with gr.Tab("Review"):
                    ReviewTab(rows, contenders[0].name, contenders[0].model.task, corrections, self.blocks)
            with gr.Tab("Chat") if rows else nullcontext():
                ChatTab(contenders, votes, corrections, system, form)

    def serve(self, port: int | None) -> str:
        """Start the server, on loopback, and return its address."""
        # Checking the host name stops DNS rebinding, where another site points its name at this address.
        only_local = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
        theme = gr.themes.Base(primary_hue="green", font=["system-ui", "sans-serif"], font_mono=["monospace"])
        theme.set(
            color_accent=_GREEN,
            button_primary_background_fill=_GREEN,
            button_primary_background_fill_dark=_GREEN,
            button_primary_background_fill_hover=_DARK_GREEN,
            button_primary_background_fill_hover_dark=_DARK_GREEN,
            checkbox_border_width="1px",
            checkbox_border_width_dark="1px",
            checkbox_border_color="#6b7280",
            checkbox_border_color_dark="#9ca3af",
        )
        try:
            return self.blocks.launch(
                server_name="127.0.0.1",
                server_port=port,
                share=False,
                ssr_mode=False,
                mcp_server=False,
                enable_monitoring=False,
                run_history=False,
                footer_links=[],
                quiet=True,
                prevent_thread_lock=True,
                theme=theme,
                css=self._css,
                head=KEYS_SCRIPT + CLICKS_SCRIPT,
                app_kwargs={"middleware": [only_local, Middleware(_SameOriginOnly)]},
            )[1]
        except OSError as error:
            taken = f"port {port}" if port else "every usual port"
            raise SproutError(f"{taken} is taken; choose another --port") from error
