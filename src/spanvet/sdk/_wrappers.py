"""Run each shape of function inside its call's context, without changing what it returns, yields or raises."""

import functools
import inspect
import sys
import types
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

from opentelemetry.context import Context, attach, detach, get_current

from spanvet.sdk._call import Call, Target
from spanvet.sdk._faults import guarded

Start = Callable[[], Call | None]


def wrap(function: Callable[..., Any], target: Target) -> Callable[..., Any]:
    body = (
        function if inspect.isroutine(function) or isinstance(function, functools.partial) else type(function).__call__
    )
    if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        return _GeneratorFunction(function, body, target)

    async def traced_async(*args: Any, **kwargs: Any) -> Any:
        call = target.start(args, kwargs, get_current())
        if call is None:
            return await target.body(function, args, kwargs)(*args, **kwargs)
        return await _await(call, lambda: target.body(function, args, kwargs)(*args, **kwargs))

    def traced(*args: Any, **kwargs: Any) -> Any:
        call = target.start(args, kwargs, get_current())
        if call is None:
            return target.body(function, args, kwargs)(*args, **kwargs)
        token = attach(call.context)
        try:
            result = target.body(function, args, kwargs)(*args, **kwargs)
        except BaseException as error:
            call.end(error=error)
            raise
        finally:
            detach(token)
        if type(result) is types.CoroutineType:  # another decorator hid that the function is async
            return _ending_with(_await(call, lambda: result), call, like=result)
        return _finish(call, result)

    return functools.wraps(function)(traced_async if inspect.iscoroutinefunction(body) else traced)


async def _await(call: Call, begin: Callable[[], Awaitable[Any]]) -> Any:
    token = attach(call.context)
    is_collected = False
    try:
        result = await begin()
    except BaseException as error:
        # The garbage collector closes a pending coroutine from wherever it runs, and the token is not valid there.
        is_collected = isinstance(error, GeneratorExit) and get_current() is not call.context
        call.end(error=error)
        raise
    finally:
        if not is_collected:
            detach(token)
    return _finish(call, result)


def _finish(call: Call, result: Any) -> Any:
    if call.follows_returned_streams and (followed := _follow(call, result)) is not None:
        return followed
    call.end(result)
    return result


@guarded
def _follow(call: Call, result: Any) -> Any:
    """If the result is a stream, keep the span open until it is read. None for any other result."""
    if _is_generator(result):
        if isinstance(result, types.GeneratorType) and inspect.getgeneratorstate(result) != inspect.GEN_CREATED:
            return None
        call.begin_stream()
        return _ending_with(_drive(result, lambda: call), call, like=result)
    # The streams of the OpenAI and Anthropic clients read from `_iterator`. Tapping that leaves the object as it is.
    if not result.__class__.__name__.endswith("Stream") or not _is_generator(getattr(result, "_iterator", None)):
        return None
    stream = getattr(result, "__wrapped__", result)  # under the proxy of an instrumentation library
    call.begin_stream()
    stream._iterator = _ending_with(_drive(stream._iterator, lambda: call), call, like=stream._iterator)
    stream.close = _closing(call, stream.close)
    return result


def _closing(call: Call, close: Callable[[], Any]) -> Callable[[], Any]:
    """Frameworks look at a function to see whether they must await it."""

    def close_sync() -> Any:
        call.end()
        return close()

    async def close_async() -> Any:
        return await close_sync()

    return close_async if inspect.iscoroutinefunction(close) else close_sync


def _is_generator(value: object) -> bool:
    return type(value) in (types.GeneratorType, types.AsyncGeneratorType)


def _ending_with(wrapper: Any, call: Call, *, like: Any) -> Any:
    """A wrapper that is dropped before its first step runs none of its code, and so cannot end the span itself."""
    wrapper.__name__, wrapper.__qualname__ = like.__name__, like.__qualname__
    weakref.finalize(wrapper, call.end, abandoned=True).atexit = False
    return wrapper


class _GeneratorFunction:
    """Passes for the generator function that it wraps, and notes the session and parent span when it is called.

    A real generator function would run nothing until its first item, which a web framework asks for only after the
    request's `with session(...)` block has ended.
    """

    def __init__(self, function: Callable[..., Any], body: Callable[..., Any], target: Target) -> None:
        functools.update_wrapper(self, function)
        self._spanvet = function, body, target

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, _, target = self._spanvet
        generator = target.body(function, args, kwargs)(*args, **kwargs)
        if Call.processor is None:
            return generator
        caller = get_current()

        def start() -> Call | None:
            call = target.start(args, kwargs, Context(get_current() | {k: v for k, v in caller.items() if v}))
            if call:
                call.begin_stream()
            return call

        wrapper = _drive(generator, start)
        wrapper.__name__, wrapper.__qualname__ = generator.__name__, generator.__qualname__
        return wrapper

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        body = vars(self)["_spanvet"][1]
        while isinstance(body, functools.partial):
            body = body.func
        return getattr(body, name)  # `__code__` and the like, by which `inspect` tells a generator function

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.FunctionType

    def __reduce__(self) -> str:
        return str(self.__qualname__)

    def __repr__(self) -> str:
        return repr(self._spanvet[0])


def _drive(generator: Any, start: Start) -> Any:
    return (_drive_async if inspect.isasyncgen(generator) else _drive_sync)(generator, start)


def _drive_sync(generator: Generator[Any, Any, Any], start: Start) -> Generator[Any, Any, Any]:
    """The body's context is current during each step only, so steps may run in any thread and nothing leaks out."""
    if (call := start()) is None:
        return (yield from generator)
    resume: Callable[[Any], Any] = generator.send
    sent: Any = None
    while True:
        token = attach(call.context)
        try:
            item = resume(sent)
        except StopIteration as stop:
            call.end(stop.value)
            return stop.value
        except BaseException as error:
            call.end(error=error)
            raise
        finally:
            sent = None
            call.context = get_current()
            detach(token)
        call.yielded(item)
        try:
            resume, sent = generator.send, (yield item)
        except BaseException as thrown:  # also the GeneratorExit of close()
            resume, sent = generator.throw, thrown


async def _drive_async(generator: AsyncGenerator[Any, Any], start: Start) -> AsyncGenerator[Any, Any]:
    call = start()
    context = call.context if call else get_current()
    step = _first_step(generator)
    while True:
        token = attach(context)
        try:
            item = await step
        except BaseException as error:
            is_done = isinstance(error, StopAsyncIteration)
            if call:
                call.end(error=None if is_done else error)
            if is_done:
                return
            raise
        finally:
            context = get_current()
            detach(token)
        if call:
            call.yielded(item)
        try:
            sent = yield item
        except BaseException as thrown:
            step = generator.athrow(thrown)
        else:
            step = generator.asend(sent)


def _first_step(generator: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Hide the generator from the event loop, which would close it and its wrapper at the same time."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
