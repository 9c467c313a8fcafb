from tests.promises import surface


def test_the_http_api_is_as_recorded():
    assert surface.openapi_now().splitlines() == surface.OPENAPI.read_text().splitlines(), surface.__doc__


def test_the_python_names_and_the_commands_are_as_recorded():
    assert surface.names_now().splitlines() == surface.NAMES.read_text().splitlines(), surface.__doc__
