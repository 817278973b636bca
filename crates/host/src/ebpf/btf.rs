//! Reads field offsets from the kernel's BTF, which aya parses but does not expose.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BtfError {
    #[error("the kernel's BTF is malformed")]
    Malformed,
    #[error("the kernel's BTF has a type of kind {0}, which is newer than this program")]
    UnknownKind(u32),
    #[error("the kernel's BTF has no field {0}.{1}")]
    NoField(&'static str, &'static str),
}

const STRUCT: u32 = 4;
const UNION: u32 = 5;

pub struct Btf<'a> {
    types: &'a [u8],
    strings: &'a [u8],
    /// Where each type starts. Type 0 is void, and has no record.
    starts: Vec<usize>,
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, BtfError> {
        let section = |at: usize| {
            let start = word(bytes, 4)? as usize + word(bytes, at)? as usize;
            bytes.get(start..)?.get(..word(bytes, at + 4)? as usize)
        };
        let magic = bytes.starts_with(&0xeb9f_u16.to_ne_bytes());
        let (true, Some(types), Some(strings)) = (magic, section(8), section(16)) else {
            return Err(BtfError::Malformed);
        };
        let mut btf = Self { types, strings, starts: Vec::new() };
        let mut at = 0;
        while at < types.len() {
            let (kind, count) = btf.shape(at).ok_or(BtfError::Malformed)?;
            btf.starts.push(at);
            // What follows the 12 common bytes, by kind: see the kernel's btf.rst.
            at += 12
                + match kind {
                    2 | 7..=12 | 16 | 18 => 0,
                    1 | 14 | 17 => 4,
                    3 => 12,
                    6 | 13 => 8 * count,
                    STRUCT | UNION | 15 | 19 => 12 * count,
                    _ => return Err(BtfError::UnknownKind(kind)),
                };
        }
        if at == types.len() { Ok(btf) } else { Err(BtfError::Malformed) }
    }

    /// The offset in bytes of `field` in `struct name`, looking inside anonymous members too.
    pub fn offset(&self, name: &'static str, field: &'static str) -> Result<u32, BtfError> {
        let named = |at: &&usize| {
            self.shape(**at).is_some_and(|(kind, _)| kind == STRUCT) && self.is_named(**at, name)
        };
        let bits = self.starts.iter().filter(named).find_map(|at| self.find(*at, field, 0));
        bits.filter(|bits| bits % 8 == 0).map(|bits| bits / 8).ok_or(BtfError::NoField(name, field))
    }

    fn shape(&self, at: usize) -> Option<(u32, usize)> {
        word(self.types, at + 4).map(|info| (info >> 24 & 0x1f, (info & 0xffff) as usize))
    }

    fn is_named(&self, at: usize, name: &str) -> bool {
        let text = word(self.types, at).and_then(|start| self.strings.get(start as usize..));
        text.and_then(|text| text.strip_prefix(name.as_bytes())?.first()) == Some(&0)
    }

    fn find(&self, at: usize, field: &str, depth: u8) -> Option<u32> {
        let (STRUCT | UNION, count) = self.shape(at).filter(|_| depth < 5)? else { return None };
        let has_bitfields = word(self.types, at + 4)? >> 31 == 1;
        (0..count).map(|index| at + 12 + 12 * index).find_map(|member| {
            let place = word(self.types, member + 8)?;
            let bits = if has_bitfields { place & 0x00ff_ffff } else { place };
            if self.is_named(member, field) {
                return (bits == place).then_some(bits);
            }
            let inner = word(self.types, member + 4).filter(|_| self.is_named(member, ""))?;
            let inner = *self.starts.get((inner as usize).checked_sub(1)?)?;
            bits.checked_add(self.find(inner, field, depth + 1)?)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// struct task { int a; int flag:1; union { int b; }; }
    fn sample() -> Vec<u8> {
        let strings = b"\0task\0a\0b\0flag\0";
        let types: Vec<u32> = [
            &[0, 1 << 24, 4, 32][..],
            &[0, UNION << 24 | 1, 4, 8, 1, 0],
            &[1, 1 << 31 | STRUCT << 24 | 3, 12, 6, 1, 0, 10, 1, 1 << 24 | 32, 0, 2, 64],
        ]
        .concat();
        let size = 4 * types.len() as u32;
        let header = [0x0001_eb9f, 24, 0, size, size, strings.len() as u32];
        header.iter().chain(&types).flat_map(|word| word.to_ne_bytes()).chain(*strings).collect()
    }

    #[test]
    fn finds_fields_inside_anonymous_members_and_refuses_bitfields() {
        let bytes = sample();
        let btf = Btf::parse(&bytes).unwrap();
        assert_eq!(btf.offset("task", "a"), Ok(0));
        assert_eq!(btf.offset("task", "b"), Ok(8));
        assert_eq!(btf.offset("task", "flag"), Err(BtfError::NoField("task", "flag")));
        assert_eq!(btf.offset("tas", "a"), Err(BtfError::NoField("tas", "a")));
    }

    proptest::proptest! {
        #[test]
        fn damage_never_invents_a_field(damage: Vec<(usize, u8)>, cut: usize) {
            let mut bytes = sample();
            assert!(Btf::parse(&bytes[..cut % bytes.len()]).is_err());
            for (at, byte) in damage.into_iter().take(4) {
                let at = at % bytes.len();
                bytes[at] = byte;
            }
            assert!(Btf::parse(&bytes).and_then(|btf| btf.offset("task", "missing")).is_err());
        }
    }
}
