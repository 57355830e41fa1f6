"""Constants that depend on the contrast agent and the field strength."""

import re
from dataclasses import dataclass

import numpy as np

from dcelib.errors import InputError

__all__ = ["AGENTS", "Agent", "get_agent", "get_t1", "identify_agent"]

DEFAULT_FIELD_T = 3.0  # relaxivity differs by about a tenth between 1.5 and 3 T
_FIELDS_T = (1.5, 3.0, 7.0)
# Seconds at _FIELDS_T. Skeletal muscle stands for tissue: tumours lie within about a third of it.
_T1_S = {"blood_t1": (1.44, 1.66, 2.1), "t1": (1.01, 1.41, 1.9)}
ASSUMED_T1_SD = 0.2  # of the logarithm of a tumour's T1 around those; at 3 T it spans about 1.0 to 2.1 s
# Proportional to tissue over plasma concentration, so errors of T1 and of the input's height scale them.
SCALED_PARAMETERS = ("ktrans", "ve", "vp", "fp", "ps")
# r1 at 7 T over r1 at 3 T: the mean of three macrocyclic agents in plasma (Szomolanyi 2019).
_RELAXIVITY_RATIO_7T = 0.9


@dataclass(frozen=True)
class Agent:
    """A gadolinium chelate."""

    relaxivities: tuple[float, float]  # r1 in plasma at 1.5 and 3 T, 1/s/mM
    molarity: float  # of the injected solution, mol/L
    dose: float  # the usual one, mmol/kg
    pattern: str  # a regular expression for its generic, chemical and trade names

    def get_relaxivity(self, field_strength: float | None = None) -> float:
        """Return r1 in 1/s/mM at `field_strength` in tesla, constant below 1.5 T and above 7 T."""
        values = (*self.relaxivities, _RELAXIVITY_RATIO_7T * self.relaxivities[1])
        return round(float(np.interp(field_strength or DEFAULT_FIELD_T, _FIELDS_T, values)), 2)


# Relaxivities are mostly after Rohrer 2005. Gadopentetate is last: other chemical names contain "DTPA".
AGENTS = {
    "gadoterate": Agent((3.6, 3.5), 0.5, 0.1, "gadoter(at|ic)|dota|clariscan|artirem|cyclolux"),
    "gadoteridol": Agent((4.1, 3.7), 0.5, 0.1, "gadoteridol|prohance|hpdo3a"),
    "gadobutrol": Agent((5.2, 5.0), 1.0, 0.1, "gadobutrol|gad[oa]vist|gadograf|btdo3a"),
    "gadobenate": Agent((6.3, 5.5), 0.5, 0.1, "gadoben|multihance|bopta"),
    "gadoxetate": Agent((6.9, 6.2), 0.25, 0.025, "gadoxet|primovist|eovist|eobdtpa"),
    "gadopiclenol": Agent((12.8, 11.6), 0.5, 0.05, "gadopiclenol|elucirem|vueway"),
    "gadodiamide": Agent((4.3, 4.0), 0.5, 0.1, "gadodiamid|omniscan|dtpabma"),
    "gadopentetate": Agent((4.1, 3.7), 0.5, 0.1, "gadopent|magnevist|magnograf|gddtpa(?!bm)"),
}


def identify_agent(text: str) -> str | None:
    """Return the key of `AGENTS` that `text` names, or None.

    Parameters
    ----------
    text : str
        Free text, such as a DICOM header's; case and punctuation are ignored.

    Examples
    --------
    >>> identify_agent("7.5 ml GADOVIST"), identify_agent("GADOLINIUM")
    ('gadobutrol', None)
    """
    letters = re.sub(r"[\W_]", "", text.casefold())
    return next((name for name, agent in AGENTS.items() if re.search(agent.pattern, letters)), None)


def get_agent(name: str) -> Agent:
    """Return the agent with this generic or trade name, or raise `InputError`.

    Parameters
    ----------
    name : str

    Examples
    --------
    >>> get_agent("Dotarem").get_relaxivity(1.5)
    3.6
    """
    if (key := identify_agent(name)) is None:
        raise InputError(
            f"agent must be one of {', '.join(AGENTS)}, or a trade name of one; got {name!r}. For another "
            "agent, give its relaxivity and dose instead.",
            "agent",
            "relaxivity",
            "dose",
        )
    return AGENTS[key]


def get_t1(name: str, field_strength: float) -> float:
    """Return the typical "blood_t1" or tissue "t1" in seconds at `field_strength` in tesla.

    T1 follows a power law of the field between the tabulated values and beyond them.

    Parameters
    ----------
    name : {"blood_t1", "t1"}
    field_strength : float

    Examples
    --------
    >>> get_t1("blood_t1", 1.5)
    1.44
    """
    log_fields, log_t1 = np.log(_FIELDS_T), np.log(_T1_S[name])
    segment = slice(0, 2) if field_strength < _FIELDS_T[1] else slice(1, 3)
    line = np.polyfit(log_fields[segment], log_t1[segment], 1)
    return round(float(np.exp(np.polyval(line, np.log(field_strength)))), 2)
