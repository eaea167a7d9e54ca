import logging

from jaxpt.system.console import adopt_warnings


def test_a_librarys_warnings_come_in_a_line_each_but_not_those_of_a_full_disk(messages):
    library = logging.getLogger("some library")
    adopt_warnings(library.name)
    library.info("Saving.")
    library.warning("Host %d is slow.\nIts stack: ...", 3)
    library.error("The save failed.", exc_info=OSError(28, "No space left on device"))

    assert messages.messages == ["some library: Host 3 is slow."]
