"""The former name of `poll_schedule`."""

from dask_rig.scaling.poll_schedule import PollSchedule


class Pace(PollSchedule):
    can_afford, note_question = PollSchedule.has_budget, PollSchedule.record_poll
