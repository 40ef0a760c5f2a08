"""A spy for tests that assert which route ran."""


def record_calls(monkeypatch, module, name):
    """The list that receives the positional arguments of each call of ``module.name``."""
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a: calls.append(a) or function(*a))
    return calls
