import gradmark.audit.child.jobs  # noqa: F401 (it adds handlers)
from gradmark.workers.child.handlers import HANDLERS
from gradmark.workers.requests import Request


def test_each_request_has_a_handler():
    assert {*Request.__subclasses__()} == {*HANDLERS}
    assert all(handler.__annotations__["request"] is kind for kind, handler in HANDLERS.items())
