"""The address of each page and form that acts. Only a POST changes anything."""

from starlette.routing import Route

from purra.inspector.acting import chat, decisions, inbox, run_forms
from purra.inspector.acting.forms import form_route

ROUTES = [
    Route("/inbox", inbox.inbox_page),
    Route("/chat", chat.chat_page),
    Route("/run/fork", run_forms.fork_page),
    Route("/run/undo", run_forms.undo_page),
    form_route("/act/decide", decisions.Decision, decisions.decide),
    form_route("/act/clear-expired", run_forms.Named, run_forms.clear_expired),
    form_route("/act/steer", run_forms.Steer, run_forms.steer),
    form_route("/act/cancel", run_forms.Shown, run_forms.cancel),
    form_route("/act/resume", run_forms.Named, run_forms.resume),
    form_route("/act/retry", run_forms.Retry, run_forms.retry),
    form_route("/act/fork", run_forms.Fork, run_forms.fork),
    form_route("/act/undo", run_forms.Undo, run_forms.undo),
    form_route("/act/send", chat.Message, chat.send),
]
