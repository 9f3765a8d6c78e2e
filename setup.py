"""setup.cfg has the rest. It cannot put a file at the top of site-packages."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPthFile(build_py):
    def run(self):
        super().run()
        installed = self.get_finalized_command("install").install_lib
        self.copy_file("loaderdoctor.pth", installed if self.editable_mode else self.build_lib)


setup(cmdclass={"build_py": BuildWithPthFile})
