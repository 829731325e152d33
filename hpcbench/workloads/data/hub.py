"""Failures of the Hugging Face hub, in the user's terms."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants

from hpcbench.errors import HpcbenchError, SettingError
from hpcbench.text import one_line

_MOVED = {
    "openwebtext": "Skylion007/openwebtext",
    "glue": "nyu-mll/glue",
    "yelp_review_full": "Yelp/yelp_review_full",
    "wikitext": "Salesforce/wikitext",
    "imdb": "stanfordnlp/imdb",
    "c4": "allenai/c4",
    "xsum": "EdinburghNLP/xsum",
    "cnn_dailymail": "abisee/cnn_dailymail",
}


def check_dataset_id(name: str) -> None:
    """Refuse a name without its owner, which `datasets` no longer loads."""
    if "/" not in name:
        hint = _MOVED.get(name.lower(), "owner/name, or the path of a file")
        raise SettingError(
            "workload.data.source", f"{name} is neither a file nor a full hub id; write {hint}"
        )


@contextmanager
def explained(key: str, name: str) -> Iterator[None]:
    """Turn a library's failure to load `name` into a `SettingError` about `key`."""
    try:
        yield
    except HpcbenchError:
        raise
    except Exception as error:
        if type(error) is OSError and error.errno:  # a full disk is not the spec's fault
            raise
        raise SettingError(key, _reason(error, name)) from error


def first_line(error: BaseException) -> str:
    """A library's message, short enough to quote."""
    return one_line(str(error), 300) or type(error).__name__


def _reason(error: BaseException, name: str) -> str:
    # The libraries wrap each other's errors, and the classes move between releases.
    kinds: set[str] = set()
    cause: BaseException | None = error
    for _ in range(10):
        kinds |= {kind.__name__ for kind in type(cause).__mro__}
        cause = cause and (cause.__cause__ or cause.__context__)
    if "GatedRepoError" in kinds or "is a gated dataset" in str(error):
        return f"{name} is gated; accept its terms on the hub, then run `hf auth login`"
    if kinds & {"RepositoryNotFoundError", "DatasetNotFoundError"}:
        return (
            f"{name} is neither a local path nor on the hub; check the spelling, or run "
            "`hf auth login` if it is private"
        )
    unreached = kinds & {"ConnectionError", "TransportError", "LocalEntryNotFoundError"}
    if unreached and constants.HF_HUB_OFFLINE:
        return f"{name} is not downloaded yet, and HF_HUB_OFFLINE is set; unset it to prepare"
    if "HfHubHTTPError" in kinds and "RemoteEntryNotFoundError" not in kinds:
        return f"the hub refused {name}; check the id, or give a local copy ({first_line(error)})"
    if unreached:
        return (
            f"cannot reach the hub for {name}; run `hpcbench prepare` on a node with internet "
            "access, or give a local copy"
        )
    return f"cannot load {name}: {first_line(error)}"
