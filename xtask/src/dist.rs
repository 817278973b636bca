//! The .deb, the .rpm and the tarball. The program itself lays down the files that go in them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use lab::shell::{output, run};
use tempfile::TempDir;

use crate::program::Architecture;
use crate::{checkout, setup};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAINTAINER: &str = "node-watcher";
/// What lintian objects to on purpose: the program is static, and the project has no mail address.
const INTENDED: &str = "statically-linked-binary,shared-library-lacks-prerequisites,\
                        malformed-contact,bogus-mail-host-in-debian-changelog";

#[derive(Clone, Copy)]
pub struct Build<'a> {
    /// One that can run here, to lay down the files.
    pub native: &'a Path,
    pub program: &'a Path,
    pub architecture: Architecture,
}

/// A package's tree, at `root` in a directory of its own.
struct Stage {
    dir: TempDir,
    /// The source tree that gives the manual and the maintainer scripts.
    source: PathBuf,
    architecture: Architecture,
}

pub fn all(build: &Build<'_>, out: &Path) -> Result<()> {
    setup::packages(&["binutils", "dpkg-dev", "lintian", "rpm", "xz-utils"])?;
    fs::create_dir_all(out)?;
    let (stage, machine) = (Stage::of(checkout(), build)?, build.architecture.machine());
    let [rpm, tarball] = [format!("-1.{machine}.rpm"), format!("-{machine}.tar.gz")]
        .map(|it| out.join(format!("node-watcher-{VERSION}{it}")));
    stage.rpm(&rpm)?;
    stage.tarball(&tarball)?;
    let deb = out.join(format!("node-watcher_{VERSION}_{}.deb", build.architecture.name()));
    // Only a program that was given to us may need any.
    let libraries = stage.sh("mkdir debian; : >debian/control; ! readelf -d program | grep -q NEEDED || dpkg-shlibdeps -O root/usr/bin/node-watcher")?;
    stage.deb(&deb, &libraries.replace("shlibs:Depends=", ", "), "xz")?;
    run(Command::new("lintian")
        .args(["--allow-root", "--fail-on", "error,warning", "--suppress-tags", INTENDED])
        .arg(&deb))?;
    [deb, rpm, tarball].iter().for_each(|file| println!("wrote {}", file.display()));
    Ok(())
}

/// The same .deb around the lab's static program, made quickly.
pub fn for_the_lab(programs: &Path) -> Result<()> {
    lab_package(checkout(), &programs.join("node-watcher"), &programs.join("node-watcher.deb"))
}

/// Likewise for a program that was built from the tree at `source`.
pub fn lab_package(source: &Path, program: &Path, deb: &Path) -> Result<()> {
    let build = Build { native: program, program, architecture: Architecture::NATIVE };
    Stage::of(source, &build)?.deb(deb, "", "none")
}

/// The .rpm and the tarball, for a guest of another architecture.
pub fn for_another_lab(build: &Build<'_>, programs: &Path) -> Result<()> {
    let (stage, name) = (Stage::of(checkout(), build)?, build.architecture.name());
    stage.rpm(&programs.join(format!("node-watcher-{name}.rpm")))?;
    stage.tarball(&programs.join(format!("node-watcher-{name}.tar.gz")))
}

impl Stage {
    fn of(source: &Path, build: &Build<'_>) -> Result<Self> {
        let stage = Self {
            dir: tempfile::tempdir()?,
            source: source.to_owned(),
            architecture: build.architecture,
        };
        fs::copy(build.native, stage.dir.path().join("native"))?;
        fs::copy(build.program, stage.dir.path().join("program"))?;
        stage.sh(&format!(
            "./native package stage \"$PWD/root\"; install -Ds --strip-program={} program root/usr/bin/node-watcher
             mkdir -p root/etc/node-watcher/config.d root/usr/share/doc/node-watcher; gzip -9n root/usr/share/man/man?/*
             cp -r \"$CHECKOUT\"/{{README.md,LICENSE-MIT,docs,deploy}} root/usr/share/doc/node-watcher; chmod -R go=u,go-w root",
            build.architecture.tool("strip")
        ))?;
        Ok(stage)
    }

    fn tarball(&self, file: &Path) -> Result<()> {
        let name = format!("node-watcher-{VERSION}-{}", self.architecture.machine());
        self.sh(&format!(
            "mkdir {name}; cp -r root/usr/bin/node-watcher root/usr/{{lib,share}} {name}; mv {name}/share/doc/*/* {name}; rm -r {name}/share/doc
             ln -s node-watcher {name}/kubectl-node_watcher
             cp \"$CHECKOUT/LICENSE-APACHE\" {name}; tar --owner=0 --group=0 --sort=name -czf tarball {name}"
        ))?;
        Ok(fs::copy(self.dir.path().join("tarball"), file).map(drop)?)
    }

    fn template(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(self.source.join("xtask/packaging").join(name))?
            .replace("@VERSION@", VERSION))
    }

    fn sh(&self, script: &str) -> Result<String> {
        let mut bash = Command::new("bash");
        output(
            bash.args(["-ec", &format!("umask 022; {script}")])
                .env("CHECKOUT", &self.source)
                .current_dir(&self.dir),
        )
    }

    fn rpm(&self, file: &Path) -> Result<()> {
        fs::write(self.dir.path().join("spec"), self.template("node-watcher.spec")?)?;
        self.sh(&format!(
            "rpmbuild -bb --quiet --target {} --define \"_topdir $PWD/rpm\" --define \"_dbpath $PWD/rpm/db\" --define \"staged $PWD/root\" \
                --define '_build_id_links none' --define '__os_install_post %nil' --define '_binary_payload w6.gzdio' spec >&2
             mv rpm/RPMS/*/*.rpm package.rpm",
            self.architecture.machine()
        ))?;
        Ok(fs::copy(self.dir.path().join("package.rpm"), file).map(drop)?)
    }

    /// This changes the tree to Debian's ways, and so comes last.
    fn deb(&self, file: &Path, libraries: &str, compression: &str) -> Result<()> {
        let maintainer = std::env::var("MAINTAINER").unwrap_or(MAINTAINER.to_owned());
        let date = self.sh("date -Ru ${SOURCE_DATE_EPOCH:+-d @$SOURCE_DATE_EPOCH}")?;
        let signer =
            if maintainer.contains('<') { maintainer.clone() } else { format!("{maintainer} <>") };
        let changelog = format!(
            "node-watcher ({VERSION}) stable; urgency=medium\n\n  * Version {VERSION}.\n\n -- {signer}  {date}\n"
        );
        let control = self
            .template("control")?
            .replace("@ARCHITECTURE@", self.architecture.name())
            .replace("@MAINTAINER@", &maintainer)
            .replace("@SIZE@", &self.sh("du -sk root | cut -f1")?)
            .replace("@LIBRARIES@", libraries);
        fs::write(self.dir.path().join("changelog"), changelog)?;
        fs::write(self.dir.path().join("control"), control)?;
        self.sh(&format!(
            "cd root; from=$CHECKOUT/xtask/packaging; doc=usr/share/doc/node-watcher
             mv usr/share/zsh/{{site-functions,vendor-completions}}
             install -m 644 \"$from/copyright\" $doc; gzip -9n <../changelog >$doc/changelog.gz
             install -D -t DEBIAN \"$from\"/{{preinst,postinst,prerm,postrm}}; install -m 644 ../control DEBIAN
             find usr -type f -exec md5sum {{}} + >DEBIAN/md5sums
             dpkg-deb --root-owner-group -Z{compression} --build . ../deb"
        ))?;
        Ok(fs::copy(self.dir.path().join("deb"), file).map(drop)?)
    }
}
