"""Motion correction of a series, and registration of other images to it."""

from dcelib.motion.alignment import VisitRegistration, register_visits
from dcelib.motion.correction import MotionCorrection, correct_motion
from dcelib.motion.record import Motion

__all__ = ["Motion", "MotionCorrection", "VisitRegistration", "correct_motion", "register_visits"]
