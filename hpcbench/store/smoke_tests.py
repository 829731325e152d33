"""A campaign's smoke tests and checks. Each is a campaign in `smoke/`, and shares its budget."""

from itertools import count
from pathlib import Path

from hpcbench.errors import InputError
from hpcbench.store.folder import MANIFEST, SMOKE, Campaign, Kind, is_campaign
from hpcbench.store.recovery import warn_missing

_PREFIXES: dict[Kind, str] = {"smoke": "", "check": "check-"}


def next_folder(home: Path, kind: Kind) -> Path:
    numbered = (home / SMOKE / f"{_PREFIXES[kind]}{number}" for number in count(1))
    return next(path for path in numbered if not path.exists())


def home_of(folder: Path, kind: Kind) -> Path | None:
    """The folder that a smoke test or a check belongs to. None for any other campaign."""
    place = folder.resolve().parent if folder.parent.name != SMOKE else folder.parent
    return place.parent if kind in _PREFIXES and place.name == SMOKE else None


def smoke_tests_in(home: Path) -> list[Campaign]:
    """Its smoke tests and checks, oldest first."""
    found = []
    for folder in filter(is_campaign, home.glob(f"{SMOKE}/*/")):
        try:
            found.append(Campaign.open(folder))
        except InputError:
            warn_missing(folder / MANIFEST, "the budget, `status` and `cancel` leave its jobs out")
    tests = [each for each in found if each.kind in _PREFIXES]
    return sorted(tests, key=lambda each: (each.manifest.created, each.folder.name))


def open_home(folder: Path) -> Campaign:
    """The campaign in `folder`. Where only tests have been submitted so far, it has no runs."""
    tests = [] if is_campaign(folder) else smoke_tests_in(folder)
    if not tests:
        return Campaign.open(folder)
    return Campaign(folder, tests[-1].manifest.model_copy(update={"kind": "benchmark", "runs": []}))


def sharing_budget(campaign: Campaign) -> list[Campaign]:
    """Every campaign whose jobs count in this one's budget, itself included."""
    home = home_of(campaign.folder, campaign.kind)
    if home is None:
        return [campaign, *smoke_tests_in(campaign.folder)]
    tests = smoke_tests_in(home)
    return [Campaign.open(home), *tests] if is_campaign(home) else tests
