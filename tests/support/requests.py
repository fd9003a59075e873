"""Requests for a test's own loop, or for a look inside."""


def request_of(frontend, prompt, settings, send=None):
    [job] = frontend.prepare(prompt, settings)
    return frontend.probe.request(job, send or [].append)
