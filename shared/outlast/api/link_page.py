"""The page behind an approval link. It runs no script, and everything on it is escaped."""

import base64
import hashlib
import json
from datetime import UTC
from html import escape

from aws_lambda_powertools.event_handler import Response

from outlast.api.problems import Reply
from outlast.engine.waits import Wait
from outlast.engine.workflow import Json
from outlast.text import visible

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 40rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; overflow-wrap: anywhere }
pre, textarea, input { box-sizing: border-box; width: 100%; padding: .75rem; border: 1px solid #8888;
  border-radius: .4rem; font: 14px/1.4 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere }
form { margin: 1.5rem 0 }
button { margin-top: .5rem; padding: .6rem 1.4rem; font: inherit; cursor: pointer }
"""
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}


def approval_page(wait: Wait, question: Json, token: str) -> Reply:
    arguments = escape(visible(json.dumps(question["arguments"], indent=2, ensure_ascii=False)))
    form = f'<form method="post" action="./{escape(wait.signal)}/form?token={escape(token)}">'
    return _page(
        f"""<h1>Run <code>{escape(visible(question["tool"]))}</code>?</h1>
<p>An agent is waiting to make this call. Decide by {wait.deadline.astimezone(UTC):%Y-%m-%d %H:%M} UTC.</p>
<pre>{arguments}</pre>
{form}<button name="decision" value="approve">Approve</button></form>
{form}<label>Or change the arguments<textarea name="arguments" rows="6" required>{arguments}</textarea></label>
<button name="decision" value="edit">Approve as edited</button></form>
{form}<label>Or say why not<input name="reason"></label>
<button name="decision" value="reject">Reject</button></form>"""
    )


def notice_page(text: str, status: int = 200) -> Reply:
    return _page(f"<p>{escape(visible(text))}</p>", status)


def _page(main: str, status: int = 200) -> Reply:
    html = (
        '<!doctype html><html lang="en"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Approval</title><style>{_STYLE}</style><main>{main}</main></html>"
    )
    return Response(status, "text/html; charset=utf-8", html, _HEADERS)
