def prepare_report(*a):
    pass


def render_report(*a):
    pass


def add_evaluation(*a):
    pass
