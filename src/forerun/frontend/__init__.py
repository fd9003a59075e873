"""Takes requests from threads and from asyncio: a prompt into tokens, and tokens into pieces.

Callers use `Frontend`, which prepares `Job`s and submits them under a `Handle`. A call goes through:

    inputs.py     the prompt into tokens
    frontend.py   the settings and the prompt into jobs, one for each reply
    requests.py   a job into a request for the loop, once it is about to run
    runner.py     the thread that steps the loop
    builder.py    the request's tokens into pieces and a reply
    handle.py     those to the caller, who may also cancel
"""
